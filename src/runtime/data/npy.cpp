#include "pipefit/runtime/npy.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <onnx/onnx_pb.h>

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "core/failure.h"
#include "pipefit/core/file.h"
#include "pipefit/core/log.h"
#include "pipefit/core/regex.h"
#include "pipefit/core/text.h"
#include "pipefit/graph/tensor_data.h"
#include "pipefit/runtime/inputs.h"

namespace pipefit {
namespace {

constexpr std::string_view kNpyMagic = "\x93NUMPY";
constexpr std::size_t kLargestNpyHeader = 1 << 16;
constexpr std::size_t kLargestNpyRank = 64;

struct NpyType {
  std::string_view code;
  std::int32_t type;
};

constexpr auto kNpyTypes = std::to_array<NpyType>({
    {"b1", onnx::TensorProto::BOOL},
    {"i1", onnx::TensorProto::INT8},
    {"i2", onnx::TensorProto::INT16},
    {"i4", onnx::TensorProto::INT32},
    {"i8", onnx::TensorProto::INT64},
    {"u1", onnx::TensorProto::UINT8},
    {"u2", onnx::TensorProto::UINT16},
    {"u4", onnx::TensorProto::UINT32},
    {"u8", onnx::TensorProto::UINT64},
    {"f2", onnx::TensorProto::FLOAT16},
    {"f4", onnx::TensorProto::FLOAT},
    {"f8", onnx::TensorProto::DOUBLE},
    {"c8", onnx::TensorProto::COMPLEX64},
    {"c16", onnx::TensorProto::COMPLEX128},
});

struct NpyHeader {
  TensorLayout layout;
  bool big_endian = false;
  bool column_major = false;
};

/// Splits the header's text from the front of `bytes`, which is left with the data.
std::string_view take_npy_header(std::string_view& bytes) {
  if (bytes.starts_with("PK")) throw Error("it is a zip archive, such as an .npz or a PyTorch file");
  if (!bytes.starts_with(kNpyMagic)) throw Error("it is not a NumPy array");
  if (bytes.size() < 12) throw Error("its header is cut short");
  const int major = static_cast<unsigned char>(bytes[6]);
  if (major < 1 || major > 3) throw Error(fmt::format("its format version, {}, is unknown", major));
  const std::size_t start = major == 1 ? 10 : 12;
  std::size_t length = 0;
  for (std::size_t at = start; at > 8; --at) length = (length << 8U) | static_cast<unsigned char>(bytes[at - 1]);
  if (length > bytes.size() - start) throw Error("its header is cut short");
  if (length > kLargestNpyHeader) throw Error("its header is longer than 64 KiB");
  const std::string_view text = bytes.substr(start, length);
  bytes.remove_prefix(start + length);
  return text;
}

NpyHeader parse_npy_header(std::string_view text) {
  const auto field = [&](std::string_view key, std::string_view value) {
    return Regex(fmt::format(R"(['"]{}['"]\s*:\s*{})", key, value)).search(text);
  };
  const auto descr = field("descr", R"(['"]([<>|=]?)([^'"]*)['"])");
  const auto order = field("fortran_order", "(True|False)");
  const auto shape = field("shape", R"(\(([^)]*)\))");
  if (!descr && order && shape) throw Error("it holds records, not numbers");
  if (!descr || !order || !shape) throw Error("its header is damaged");
  const auto* const known = std::ranges::find(kNpyTypes, (*descr)[2], &NpyType::code);
  if (known == kNpyTypes.end()) throw Error(fmt::format("its dtype, '{}', is not a boolean or a number", (*descr)[2]));

  NpyHeader header{.layout = {known->type}, .big_endian = (*descr)[1] == ">", .column_major = (*order)[1] == "True"};
  for (std::string_view size : split((*shape)[1], ',')) {
    size = trim(size);
    if (size.empty()) continue;
    if (size.ends_with('L')) size.remove_suffix(1);  // As Python 2 wrote it.
    const std::optional<std::int64_t> value = parse_integer(size);
    if (!value || *value < 0 || header.layout.shape.size() == kLargestNpyRank) throw Error("its shape is damaged");
    header.layout.shape.push_back(*value);
  }
  return header;
}

void copy_column_major(const std::byte* source, const Tensor& tensor, std::size_t width) {
  const std::vector<std::int64_t>& shape = tensor.layout().shape;
  std::vector<std::size_t> strides(shape.size(), width);
  for (std::size_t axis = 1; axis < shape.size(); ++axis) strides[axis] = strides[axis - 1] * shape[axis - 1];
  std::vector<std::int64_t> index(shape.size());
  std::size_t from = 0;
  for (std::size_t to = 0; to < tensor.bytes().size(); to += width) {
    std::copy_n(source + from, width, tensor.bytes().data() + to);
    for (std::size_t axis = shape.size(); axis-- > 0;) {
      from += strides[axis];
      if (++index[axis] < shape[axis]) break;
      from -= strides[axis] * shape[axis];
      index[axis] = 0;
    }
  }
}

Tensor decode_npy(std::string_view bytes) {
  const NpyHeader header = parse_npy_header(take_npy_header(bytes));
  if (header.layout.bytes() > std::ssize(bytes)) {
    throw Error(fmt::format("it is cut short: {} takes {} bytes, and it has {}", header.layout.text(),
                            header.layout.bytes(), bytes.size()));
  }
  Tensor tensor(header.layout);
  const std::span data = tensor.bytes();
  const std::int32_t type = header.layout.type;
  const auto* const source = reinterpret_cast<const std::byte*>(bytes.data());
  const auto width = static_cast<std::size_t>(graph::element_bits(type) / 8);
  if (header.column_major) {
    copy_column_major(source, tensor, width);
  } else {
    std::copy_n(source, data.size(), data.data());
  }
  if (header.big_endian) {
    const bool complex = type == onnx::TensorProto::COMPLEX64 || type == onnx::TensorProto::COMPLEX128;
    const std::size_t number = complex ? width / 2 : width;
    for (std::size_t at = 0; at < data.size(); at += number) std::ranges::reverse(data.subspan(at, number));
  }
  return tensor;
}

/// Scalars are stacked; anything else is joined along its first axis.
TensorLayout joined_layout(const std::filesystem::path& path, std::span<const Tensor> parts) {
  TensorLayout whole = parts.front().layout();
  if (parts.size() == 1) return whole;
  std::int64_t rows = 0;
  for (const Tensor& part : parts) {
    TensorLayout layout = part.layout();
    rows += layout.shape.empty() ? 1 : layout.shape.front();
    if (!layout.shape.empty() && !whole.shape.empty()) layout.shape.front() = whole.shape.front();
    if (layout != whole) {
      throw failure("outputs_do_not_join", {path.string(), whole.text(), part.layout().text()});
    }
  }
  whole.shape.resize(std::max<std::size_t>(whole.shape.size(), 1));
  whole.shape.front() = rows;
  return whole;
}

std::string encode_npy_header(std::string_view code, const std::vector<std::int64_t>& shape) {
  std::string text =
      fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }}", code.substr(1) == "1" ? '|' : '<',
                  code, fmt::join(shape, ", "), shape.size() == 1 ? "," : "");
  constexpr std::int64_t kPrefix = 10;
  text.resize(round_up(kPrefix + std::ssize(text) + 1, 64) - kPrefix, ' ');
  text.back() = '\n';
  const std::array version_and_length = {'\1', '\0', static_cast<char>(text.size() & 0xFFU),
                                         static_cast<char>(text.size() >> 8U)};
  return std::string(kNpyMagic).append(version_and_length.data(), version_and_length.size()) + text;
}

}  // namespace

std::string output_file_name(const std::string& output, std::set<std::string>& taken) {
  constexpr std::size_t kLongestName = 200;
  std::string stem = output.substr(0, kLongestName);
  std::ranges::replace_if(stem, [](unsigned char c) { return c == '/' || c == '\\' || c < ' '; }, '_');
  if (stem == output) return stem + ".npy";
  while (!taken.insert(stem).second) stem += '_';
  log_info(fmt::format("output '{}' is written as {}.npy", output, stem));
  return stem + ".npy";
}

Tensor read_npy(const std::filesystem::path& path) {
  const MappedFile file(path);
  try {
    return decode_npy(file.bytes());
  } catch (const Error& error) {
    throw Error(fmt::format("cannot read {}: {}", path.string(), error.what()),
                "write one array of numbers with numpy.save");
  }
}

void write_npy(const std::filesystem::path& path, std::span<const Tensor> parts) {
  const TensorLayout whole = joined_layout(path, parts);
  const std::int32_t type = whole.type == onnx::TensorProto::BFLOAT16 ? onnx::TensorProto::FLOAT : whole.type;
  const auto* const known = std::ranges::find(kNpyTypes, type, &NpyType::type);
  if (known == kNpyTypes.end() || whole.shape.size() > kLargestNpyRank) {
    throw Error(fmt::format("cannot write {}: NumPy has no array like {}", path.string(), whole.text()),
                "cast that output to float32 or int32 in the model");
  }
  AtomicFile file(path);
  file.write(encode_npy_header(known->code, whole.shape));
  for (const Tensor& part : parts) {
    const Tensor stored = convert_tensor(part, type, path.string());
    file.write({stored.values<char>().data(), stored.bytes().size()});
  }
  file.commit();
}

}  // namespace pipefit
