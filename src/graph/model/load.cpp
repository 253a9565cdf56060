// Protobuf can only parse a message whole, and none over 2 GB. So the file is first copied at the
// level of the wire format with each large tensor payload left out, and only that copy is parsed.
#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "core/command_files.h"
#include "graph/model/normalize.h"
#include "graph/model/weight_files.h"
#include "pipefit/core/error.h"
#include "pipefit/core/file.h"
#include "pipefit/graph/model.h"
#include "pipefit/graph/tensor_data.h"

namespace pipefit::graph {
namespace {

constexpr int kMaxMessageDepth = 100;  // Protobuf's own limit: about 30 nested subgraphs.

enum class WireType : std::uint8_t { varint = 0, fixed64 = 1, bytes = 2, fixed32 = 5 };

struct WireField {
  std::uint64_t number = 0;
  WireType type = WireType::varint;
  std::string_view whole;    // With its tag and length.
  std::string_view payload;  // Of a length-delimited field.
};

std::optional<std::uint64_t> take_varint(std::string_view& bytes) {
  std::uint64_t value = 0;
  for (unsigned shift = 0; shift < 64 && !bytes.empty(); shift += 7) {
    const auto byte = static_cast<std::uint8_t>(bytes.front());
    bytes.remove_prefix(1);
    value |= std::uint64_t{byte & 0x7FU} << shift;
    if (byte < 0x80U) return value;
  }
  return std::nullopt;
}

void put_varint(std::uint64_t value, std::string& out) {
  for (; value >= 0x80U; value >>= 7U) out.push_back(static_cast<char>(value | 0x80U));
  out.push_back(static_cast<char>(value));
}

/// Removes the first field from `bytes`. Nothing if it is malformed or cut short.
std::optional<WireField> take_field(std::string_view& bytes) {
  const std::string_view start = bytes;
  const auto tag = take_varint(bytes);
  if (!tag) return std::nullopt;
  WireField field{.number = *tag >> 3U, .type = static_cast<WireType>(*tag & 7U), .whole = {}, .payload = {}};
  std::optional<std::uint64_t> length;
  switch (field.type) {
    case WireType::varint:
      length = take_varint(bytes) ? std::optional<std::uint64_t>(0) : std::nullopt;
      break;
    case WireType::fixed64:
      length = 8;
      break;
    case WireType::fixed32:
      length = 4;
      break;
    case WireType::bytes:
      length = take_varint(bytes);
      break;
  }
  if (!length || *length > bytes.size()) return std::nullopt;
  field.payload = bytes.substr(0, *length);
  bytes.remove_prefix(*length);
  field.whole = start.substr(0, start.size() - bytes.size());
  return field;
}

/// The messages through which a model can hold a tensor.
enum class Message : std::uint8_t { model, function, graph, node, attribute, tensor, other };

Message message_in(Message parent, std::uint64_t field) {
  switch (parent) {
    case Message::model:
      if (field == onnx::ModelProto::kGraphFieldNumber) return Message::graph;
      return field == onnx::ModelProto::kFunctionsFieldNumber ? Message::function : Message::other;
    case Message::function:
      return field == onnx::FunctionProto::kNodeFieldNumber ? Message::node : Message::other;
    case Message::graph:
      if (field == onnx::GraphProto::kNodeFieldNumber) return Message::node;
      return field == onnx::GraphProto::kInitializerFieldNumber ? Message::tensor : Message::other;
    case Message::node:
      return field == onnx::NodeProto::kAttributeFieldNumber ? Message::attribute : Message::other;
    case Message::attribute:
      if (field == onnx::AttributeProto::kGFieldNumber) return Message::graph;
      return field == onnx::AttributeProto::kTFieldNumber ? Message::tensor : Message::other;
    default:
      return Message::other;
  }
}

/// Packed floats and doubles have the layout of raw data; packed integers are varints.
bool has_raw_layout(std::uint64_t field) {
  return field == onnx::TensorProto::kRawDataFieldNumber || field == onnx::TensorProto::kFloatDataFieldNumber ||
         field == onnx::TensorProto::kDoubleDataFieldNumber;
}

Error damaged(std::string_view problem) {
  return Error(fmt::format("not a valid ONNX model: {}", problem), "export or download it again");
}

class WeightStripper {
 public:
  WeightStripper(const MappedFile& file, std::string location) : file_(file), location_(std::move(location)) {}

  [[nodiscard]] std::string copy(std::string_view bytes, Message message, int depth) const {
    if (depth > kMaxMessageDepth) throw damaged("its subgraphs are nested too deeply");
    if (message == Message::tensor) return copy_tensor(bytes);
    std::string out;
    while (!bytes.empty()) {
      const WireField field = next(bytes);
      const Message inner = message_in(message, field.number);
      if (field.type != WireType::bytes || field.payload.size() < kLargeTensorBytes || inner == Message::other) {
        out += field.whole;
        continue;
      }
      const std::string payload = copy(field.payload, inner, depth + 1);
      put_varint((field.number << 3U) | static_cast<unsigned>(WireType::bytes), out);
      put_varint(payload.size(), out);
      out += payload;
    }
    return out;
  }

 private:
  static WireField next(std::string_view& bytes) {
    const auto field = take_field(bytes);
    if (!field) throw damaged("it is truncated or damaged");
    return *field;
  }

  [[nodiscard]] std::string copy_tensor(std::string_view whole) const {
    std::string header;
    std::string_view data;
    int data_fields = 0;
    for (std::string_view bytes = whole; !bytes.empty();) {
      const WireField field = next(bytes);
      if (has_raw_layout(field.number)) {
        data = field.payload;
        ++data_fields;
      } else {
        header += field.whole;
      }
    }
    if (data_fields != 1 || data.size() < kLargeTensorBytes) return std::string(whole);

    onnx::TensorProto tensor;
    if (!tensor.ParseFromString(header)) throw damaged("a tensor in it is damaged");
    if (tensor.data_type() == onnx::TensorProto::INT64 && data.size() <= kMaxShapeElements * sizeof(std::int64_t)) {
      return std::string(whole);
    }
    // Reading the header mapped some of the data around it.
    file_.release(whole);
    if (tensor.data_location() != onnx::TensorProto::EXTERNAL) {
      const auto offset = static_cast<std::uint64_t>(data.data() - file_.bytes().data());
      set_external_data(tensor, location_, offset, data.size());
    }
    return tensor.SerializeAsString();
  }

  const MappedFile& file_;
  std::string location_;
};

onnx::ModelProto parse_without_weights(const MappedFile& file, std::string location) {
  if (file.bytes().starts_with("version https://git-lfs")) {
    throw Error("this is a Git LFS pointer, not the model", "fetch the model with: git lfs pull");
  }
  if (!looks_like_onnx(file.bytes())) {
    throw Error(file.bytes().empty() ? "the file is empty" : "not an ONNX model", "this command needs a .onnx file");
  }
  onnx::ModelProto proto;
  if (!proto.ParseFromString(WeightStripper(file, std::move(location)).copy(file.bytes(), Message::model, 0))) {
    throw damaged("it is damaged");
  }
  if (!proto.has_graph()) throw damaged("it has no graph");
  // The imports follow the graph, so a file that is cut there still parses.
  if (proto.opset_import().empty() && proto.ir_version() >= 3) {
    throw damaged("it imports no operator set, so it may be truncated");
  }
  return proto;
}

}  // namespace

Model load_model(const std::filesystem::path& file, std::string name) {
  if (name.empty()) name = file.string();
  const MappedFile mapped(file);
  const auto naming_the_model = [&](const auto& work) {
    try {
      return work();
    } catch (const Error& error) {
      throw Error(fmt::format("{}: {}", name, error.what()), error.next_step());
    }
  };
  onnx::ModelProto proto = naming_the_model([&] { return parse_without_weights(mapped, file.filename().string()); });
  for (const std::filesystem::path& weights : weight_files(proto, file.parent_path())) declare_input(weights);
  return naming_the_model([&] { return Model(std::move(proto), file, name); });
}

bool looks_like_onnx(std::string_view head) {
  // Writers emit fields in order: the IR version, some short metadata, then the graph.
  constexpr std::uint64_t kMaxIrVersion = 100;
  if (!head.starts_with('\x08')) return false;
  head.remove_prefix(1);
  const auto ir_version = take_varint(head);
  if (!ir_version || *ir_version == 0 || *ir_version > kMaxIrVersion) return false;
  while (true) {
    std::string_view rest = head;
    const std::uint64_t tag = take_varint(rest).value_or(0);
    const std::uint64_t number = tag >> 3U;
    const WireType expected = number == onnx::ModelProto::kModelVersionFieldNumber ? WireType::varint : WireType::bytes;
    if (number < 2 || static_cast<WireType>(tag & 7U) != expected) return false;
    if (number == onnx::ModelProto::kGraphFieldNumber) return true;
    if (!take_field(head)) return number == onnx::ModelProto::kDocStringFieldNumber;
  }
}

}  // namespace pipefit::graph
