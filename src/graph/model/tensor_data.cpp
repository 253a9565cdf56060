#include "pipefit/graph/tensor_data.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <cstring>
#include <fstream>
#include <limits>
#include <string_view>
#include <type_traits>
#include <utility>

#include "core/failure.h"
#include "pipefit/graph/nodes.h"

namespace pipefit::graph {
namespace {

static_assert(std::endian::native == std::endian::little, "ONNX stores tensors little-endian");

using Proto = onnx::TensorProto;

struct ElementInfo {
  std::string_view name;
  int bits;
};

// Indexed by ONNX's code for the type.
constexpr auto kElements = std::to_array<ElementInfo>({
    {"undefined", 0},      {"float32", 32},  {"uint8", 8},        {"int8", 8},           {"uint16", 16},
    {"int16", 16},         {"int32", 32},    {"int64", 64},       {"string", 0},         {"bool", 8},
    {"float16", 16},       {"float64", 64},  {"uint32", 32},      {"uint64", 64},        {"complex64", 64},
    {"complex128", 128},   {"bfloat16", 16}, {"float8e4m3fn", 8}, {"float8e4m3fnuz", 8}, {"float8e5m2", 8},
    {"float8e5m2fnuz", 8}, {"uint4", 4},     {"int4", 4},         {"float4e2m1", 4},     {"float8e8m0", 8},
    {"uint2", 2},          {"int2", 2},
});

bool is_listed(ElementType type) { return type >= 0 && std::cmp_less(type, kElements.size()); }

std::span<const std::int64_t> dims_of(const Proto& tensor) {
  return {tensor.dims().data(), static_cast<std::size_t>(tensor.dims_size())};
}

[[noreturn]] void throw_too_large(std::span<const std::int64_t> dims) {
  throw failure("tensor_size_overflow", {fmt::to_string(fmt::join(dims, ", "))});
}

[[noreturn]] void throw_bad_data(const Proto& tensor, std::string_view problem) {
  throw Error(fmt::format("tensor {} {}", tensor.name(), problem), "the model is damaged: export or download it again");
}

std::optional<std::uint64_t> external_number(const Proto& tensor, std::string_view key) {
  const auto text = find_metadata(tensor.external_data(), key);
  if (!text || text->empty()) return std::nullopt;
  std::uint64_t value = 0;
  const auto [end, error] = std::from_chars(text->data(), text->data() + text->size(), value);
  if (error != std::errc() || end != text->data() + text->size()) {
    throw_bad_data(tensor, fmt::format("has the external-data {} '{}'", key, *text));
  }
  return value;
}

void read_external(const Proto& tensor, const ExternalData& data, std::span<std::byte> out) {
  std::ifstream file(data.file, std::ios::binary);
  if (!file) {
    throw Error(fmt::format("cannot open {}, which holds the data of {}", data.file.string(), tensor.name()),
                "put the model's weight files beside it");
  }
  file.seekg(static_cast<std::streamoff>(data.offset));
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-reinterpret-cast): streams read chars.
  if (!file.read(reinterpret_cast<char*>(out.data()), static_cast<std::streamsize>(out.size()))) {
    throw_bad_data(tensor, fmt::format("lies past the end of {}", data.file.string()));
  }
}

/// Copies the low `width` bytes of each value: typed fields are wider than the elements they hold.
template <typename Values>
void pack_field(const Proto& tensor, const Values& values, std::size_t width, std::span<std::byte> out) {
  if (static_cast<std::size_t>(values.size()) * width != out.size()) {
    throw_bad_data(tensor, "holds a number of values that contradicts its shape");
  }
  for (const auto& value : values) {
    std::memcpy(out.data(), &value, width);
    out = out.subspan(width);
  }
}

double half_to_double(std::uint16_t bits) {
  const int exponent = static_cast<int>((bits >> 10U) & 0x1FU);
  const int fraction = static_cast<int>(bits & 0x3FFU);
  double magnitude = exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(fraction + 1024, exponent - 25);
  if (exponent == 31) magnitude = fraction == 0 ? HUGE_VAL : std::numeric_limits<double>::quiet_NaN();
  return (bits & 0x8000U) != 0 ? -magnitude : magnitude;
}

std::uint16_t double_to_half(double value) {
  if (std::isnan(value)) return 0x7E00;
  const unsigned sign = std::signbit(value) ? 0x8000U : 0U;
  const double magnitude = std::min(std::abs(value), 65536.0);  // Rounds to infinity.
  const int exponent = magnitude < std::ldexp(1.0, -14) ? -14 : std::ilogb(magnitude);
  // The rounded significand has its leading 1, which carries into the exponent field.
  const int significand = static_cast<int>(std::nearbyint(std::ldexp(magnitude, 10 - exponent)));
  return static_cast<std::uint16_t>(sign | static_cast<unsigned>(((exponent + 14) * 1024) + significand));
}

std::uint16_t double_to_bfloat(double value) {
  if (std::isnan(value)) return 0x7FC0;
  const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(value));
  return static_cast<std::uint16_t>((bits + 0x7FFFU + ((bits >> 16U) & 1U)) >> 16U);
}

struct Half {
  std::uint16_t bits;
};
struct BrainFloat {
  std::uint16_t bits;
};
struct Boolean {
  std::uint8_t bits;
};

/// Converts between numbers and stored elements, with no undefined behaviour out of range.
template <typename To, typename From>
To convert_number(From value) {
  if constexpr (std::is_same_v<From, Half>) {
    return convert_number<To>(half_to_double(value.bits));
  } else if constexpr (std::is_same_v<From, BrainFloat>) {
    return convert_number<To>(std::bit_cast<float>(std::uint32_t{value.bits} << 16U));
  } else if constexpr (std::is_same_v<From, Boolean>) {
    return static_cast<To>(value.bits != 0);
  } else if constexpr (std::is_same_v<To, Half>) {
    return {double_to_half(static_cast<double>(value))};
  } else if constexpr (std::is_same_v<To, BrainFloat>) {
    return {double_to_bfloat(static_cast<double>(value))};
  } else if constexpr (std::is_same_v<To, Boolean>) {
    return {static_cast<std::uint8_t>(value != 0)};
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    if (!(value > static_cast<From>(std::numeric_limits<To>::min()))) return std::numeric_limits<To>::min();
    if (value >= static_cast<From>(std::numeric_limits<To>::max())) return std::numeric_limits<To>::max();
    return static_cast<To>(value);
  } else {
    return static_cast<To>(value);  // NOLINT(bugprone-signed-char-misuse): int8 is a number here.
  }
}

/// Calls `visit` with a value of the C++ type that stores `type`. False if there is none.
template <typename Visit>
bool visit_storage(ElementType type, const Visit& visit) {
  const auto with = [&](auto sample) {
    visit(sample);
    return true;
  };
  switch (type) {
    case Proto::FLOAT:
      return with(float{});
    case Proto::DOUBLE:
      return with(double{});
    case Proto::FLOAT16:
      return with(Half{});
    case Proto::BFLOAT16:
      return with(BrainFloat{});
    case Proto::BOOL:
      return with(Boolean{});
    case Proto::INT8:
      return with(std::int8_t{});
    case Proto::INT16:
      return with(std::int16_t{});
    case Proto::INT32:
      return with(std::int32_t{});
    case Proto::INT64:
      return with(std::int64_t{});
    case Proto::UINT8:
      return with(std::uint8_t{});
    case Proto::UINT16:
      return with(std::uint16_t{});
    case Proto::UINT32:
      return with(std::uint32_t{});
    case Proto::UINT64:
      return with(std::uint64_t{});
    default:
      return false;
  }
}

template <typename Number>
std::vector<Number> decode_numbers(const Proto& tensor, const std::filesystem::path& directory) {
  const std::string bytes = read_data(tensor, directory);
  std::vector<Number> values;
  const bool known = visit_storage(tensor.data_type(), [&](auto stored) {
    values.resize(bytes.size() / sizeof(stored));
    for (std::size_t i = 0; i < values.size(); ++i) {
      std::memcpy(&stored, &bytes[i * sizeof(stored)], sizeof(stored));
      values[i] = convert_number<Number>(stored);
    }
  });
  if (!known) {
    throw Error(fmt::format("tensor {} is of type {}, which cannot be read as numbers", tensor.name(),
                            element_name(tensor.data_type())));
  }
  return values;
}

template <typename Number>
Proto encode_numbers(std::string name, ElementType type, std::span<const std::int64_t> dims,
                     std::span<const Number> values) {
  Proto tensor;
  tensor.set_name(std::move(name));
  tensor.set_data_type(type);
  tensor.mutable_dims()->Assign(dims.begin(), dims.end());
  std::string& bytes = *tensor.mutable_raw_data();
  const bool known = visit_storage(type, [&](auto stored) {
    bytes.resize(values.size() * sizeof(stored));
    for (std::size_t i = 0; i < values.size(); ++i) {
      stored = convert_number<decltype(stored)>(values[i]);
      std::memcpy(&bytes[i * sizeof(stored)], &stored, sizeof(stored));
    }
  });
  if (!known || std::cmp_not_equal(values.size(), element_count(dims))) {
    throw Error(fmt::format("cannot make {} as {}[{}] from {} numbers", tensor.name(), element_name(type),
                            fmt::join(dims, ", "), values.size()));
  }
  return tensor;
}

void clear_data(Proto& tensor) {
  tensor.clear_raw_data();
  tensor.clear_float_data();
  tensor.clear_double_data();
  tensor.clear_int32_data();
  tensor.clear_int64_data();
  tensor.clear_uint64_data();
  tensor.clear_external_data();
  tensor.clear_data_location();
}

}  // namespace

int element_bits(ElementType type) { return is_listed(type) ? kElements.at(static_cast<std::size_t>(type)).bits : 0; }

std::string element_name(ElementType type) {
  return is_listed(type) ? std::string(kElements.at(static_cast<std::size_t>(type)).name) : fmt::format("type{}", type);
}

bool is_floating(ElementType type) {
  return is_listed(type) && kElements.at(static_cast<std::size_t>(type)).name.find("float") != std::string_view::npos;
}

bool is_float8(ElementType type) { return is_floating(type) && element_bits(type) == 8; }

bool is_plain_number(ElementType type) {
  return visit_storage(type, [](auto /*stored*/) {});
}

std::int64_t element_count(std::span<const std::int64_t> dims) {
  if (std::ranges::any_of(dims, [](std::int64_t size) { return size < 0; })) {
    throw failure("negative_axis", {fmt::to_string(fmt::join(dims, ", "))});
  }
  if (std::ranges::find(dims, 0) != dims.end()) return 0;
  std::int64_t count = 1;
  for (const std::int64_t size : dims) {
    if (__builtin_mul_overflow(count, size, &count)) throw_too_large(dims);
  }
  return count;
}

std::int64_t tensor_bytes(ElementType type, std::span<const std::int64_t> dims) {
  std::int64_t bits = 0;
  if (__builtin_mul_overflow(element_count(dims), element_bits(type), &bits)) throw_too_large(dims);
  return (bits / 8) + (bits % 8 != 0 ? 1 : 0);
}

std::int64_t tensor_bytes(const onnx::TensorProto& tensor) {
  std::int64_t bytes = tensor_bytes(tensor.data_type(), dims_of(tensor));
  for (const auto& text : tensor.string_data()) bytes += std::ssize(text);
  return bytes;
}

std::optional<ExternalData> external_data(const onnx::TensorProto& tensor, const std::filesystem::path& directory) {
  if (tensor.data_location() != Proto::EXTERNAL) return std::nullopt;
  const auto location =
      std::filesystem::path(find_metadata(tensor.external_data(), "location").value_or("")).lexically_normal();
  if (location.empty() || location.is_absolute() || *location.begin() == "..") {
    throw Error(fmt::format("tensor {} keeps its data in '{}', which is not in the model's folder", tensor.name(),
                            location.string()),
                "save the model again with its weight files beside it");
  }
  const auto length = static_cast<std::uint64_t>(tensor_bytes(tensor));
  // Some writers leave the length 0 to mean "as the shape says".
  if (const auto stated = external_number(tensor, "length").value_or(0); stated != 0 && stated != length) {
    throw_bad_data(tensor, fmt::format("has {} bytes of data, but its shape needs {}", stated, length));
  }
  return ExternalData{directory / location, external_number(tensor, "offset").value_or(0), length};
}

void set_external_data(onnx::TensorProto& tensor, const std::string& location, std::uint64_t offset,
                       std::uint64_t length) {
  clear_data(tensor);
  tensor.set_data_location(Proto::EXTERNAL);
  set_metadata(*tensor.mutable_external_data(), "location", location);
  set_metadata(*tensor.mutable_external_data(), "offset", std::to_string(offset));
  set_metadata(*tensor.mutable_external_data(), "length", std::to_string(length));
}

bool has_data(const onnx::TensorProto& tensor, const std::filesystem::path& directory) {
  const auto external = external_data(tensor, directory);
  std::error_code ignored;
  return !external || std::filesystem::is_regular_file(external->file, ignored);
}

void read_data(const onnx::TensorProto& tensor, const std::filesystem::path& directory, std::span<std::byte> out) {
  const ElementType type = tensor.data_type();
  if (element_bits(type) == 0 || std::cmp_not_equal(out.size(), tensor_bytes(tensor))) {
    throw Error(fmt::format("cannot read {} tensor {} as {} bytes", element_name(type), tensor.name(), out.size()));
  }
  if (out.empty()) return;
  const auto width = static_cast<std::size_t>(std::max(1, element_bits(type) / 8));
  if (const auto external = external_data(tensor, directory)) {
    read_external(tensor, *external, out);
  } else if (tensor.has_raw_data()) {
    if (tensor.raw_data().size() != out.size()) throw_bad_data(tensor, "has data that contradicts its shape");
    std::memcpy(out.data(), tensor.raw_data().data(), out.size());
  } else if (type == Proto::FLOAT || type == Proto::COMPLEX64) {
    pack_field(tensor, tensor.float_data(), sizeof(float), out);
  } else if (type == Proto::DOUBLE || type == Proto::COMPLEX128) {
    pack_field(tensor, tensor.double_data(), sizeof(double), out);
  } else if (type == Proto::INT64) {
    pack_field(tensor, tensor.int64_data(), width, out);
  } else if (type == Proto::UINT32 || type == Proto::UINT64) {
    pack_field(tensor, tensor.uint64_data(), width, out);
  } else {
    pack_field(tensor, tensor.int32_data(), width, out);
  }
}

std::string read_data(const onnx::TensorProto& tensor, const std::filesystem::path& directory) {
  std::string bytes(static_cast<std::size_t>(tensor_bytes(tensor)), '\0');
  read_data(tensor, directory, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

onnx::TensorProto with_data(const onnx::TensorProto& tensor, const std::filesystem::path& directory) {
  Proto copy = tensor;
  if (tensor.data_type() == Proto::STRING) return copy;
  clear_data(copy);
  copy.set_raw_data(read_data(tensor, directory));
  return copy;
}

std::vector<std::int64_t> read_integers(const onnx::TensorProto& tensor, const std::filesystem::path& directory) {
  return decode_numbers<std::int64_t>(tensor, directory);
}

std::vector<double> read_reals(const onnx::TensorProto& tensor, const std::filesystem::path& directory) {
  return decode_numbers<double>(tensor, directory);
}

onnx::TensorProto make_tensor(std::string name, ElementType type, std::span<const std::int64_t> dims,
                              std::span<const std::int64_t> values) {
  return encode_numbers(std::move(name), type, dims, values);
}

onnx::TensorProto make_tensor(std::string name, ElementType type, std::span<const std::int64_t> dims,
                              std::span<const double> values) {
  return encode_numbers(std::move(name), type, dims, values);
}

onnx::TensorProto make_scalar(std::string name, ElementType type, double value) {
  return make_tensor(std::move(name), type, {}, std::span<const double>(&value, 1));
}

onnx::TensorProto make_int64s(std::string name, const std::vector<std::int64_t>& values) {
  return make_tensor(std::move(name), Proto::INT64, std::array<std::int64_t, 1>{std::ssize(values)}, values);
}

}  // namespace pipefit::graph
