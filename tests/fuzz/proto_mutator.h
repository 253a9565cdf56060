#pragma once

// Changing a message's bytes at random nearly always breaks the length of a message around them, and Protobuf then
// refuses the whole. This changes one field at any depth, and writes the lengths anew. It needs no schema.

#include <google/protobuf/unknown_field_set.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <random>
#include <string>
#include <utility>
#include <vector>

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t most);

namespace pipefit::fuzz {

inline void mutate_bytes(std::string& bytes) {
  const std::size_t size = bytes.size();
  bytes.resize(size + 16);
  bytes.resize(LLVMFuzzerMutate(reinterpret_cast<std::uint8_t*>(bytes.data()), size, bytes.size()));
}

/// A neighbour, as ids are; a small number, as axes and types are; or one at a limit.
inline std::uint64_t mutate_number(std::uint64_t number, std::minstd_rand& random) {
  const std::uint64_t choices[] = {number + 1, number - 1, random() % 40, ~std::uint64_t{0} - (random() % 4),
                                   (std::uint64_t{1} << (random() % 64)) - (random() % 2)};
  return choices[random() % std::size(choices)];
}

inline void mutate_message(std::string& bytes, std::minstd_rand& random) {
  using google::protobuf::UnknownField;
  google::protobuf::UnknownFieldSet fields;
  if (random() % 32 == 0 || !fields.ParseFromString(bytes) || fields.empty()) {
    mutate_bytes(bytes);
    return;
  }
  std::vector<double> sizes(fields.field_count(), 8);
  for (int index = 0; index < fields.field_count(); ++index) {
    const UnknownField& field = fields.field(index);
    if (field.type() == UnknownField::TYPE_LENGTH_DELIMITED) sizes[index] += field.length_delimited().size();
  }
  const int index = std::discrete_distribution<int>(sizes.begin(), sizes.end())(random);
  UnknownField& field = *fields.mutable_field(index);
  if (const auto action = random() % 24; action == 0) {
    fields.DeleteSubrange(index, 1);
  } else if (action == 1) {
    fields.AddField(UnknownField(field));
  } else if (action == 2) {  // A field whose value is zero is left out, so it has to be added.
    fields.AddVarint(static_cast<int>(1 + (random() % 40)), mutate_number(0, random));
  } else if (field.type() == UnknownField::TYPE_VARINT) {
    field.set_varint(mutate_number(field.varint(), random));
  } else if (field.type() == UnknownField::TYPE_LENGTH_DELIMITED) {
    std::string content(field.length_delimited());
    mutate_message(content, random);
    field.set_length_delimited(std::move(content));
  }
  static_cast<void>(fields.SerializeToString(&bytes));
}

}  // namespace pipefit::fuzz

// NOLINTNEXTLINE(readability-identifier-naming, misc-definitions-in-headers)
extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t most, unsigned seed) {
  std::minstd_rand random(seed);
  std::string bytes(reinterpret_cast<const char*>(data), size);
  pipefit::fuzz::mutate_message(bytes, random);
  if (bytes.size() > most) return LLVMFuzzerMutate(data, size, most);
  std::ranges::copy(bytes, data);
  return bytes.size();
}
