#include "pipefit/profile/saved.h"

#include <fmt/format.h>
#include <tbb/parallel_for.h>
#include <tbb/parallel_invoke.h>
#include <zstd.h>

#include <algorithm>
#include <bit>
#include <limits>
#include <memory>
#include <new>
#include <span>
#include <vector>

#include "core/failure.h"
#include "pipefit/core/file.h"
#include "profile/saved/body.h"
#include "profile/saved/pfit.pb.h"

namespace pipefit {
namespace {

static_assert(std::endian::native == std::endian::little, "the tile columns are stored as they lie in memory");

constexpr std::string_view kMagic = "pipefit profile";
constexpr std::uint32_t kVersion = 1;
constexpr std::size_t kPieceEntries = std::size_t{1} << 20U;
constexpr std::size_t kMostMessageBytes = std::numeric_limits<int>::max();
constexpr std::size_t kMostPieces = 2048;  // 8 GiB in a column.

using Pieces = google::protobuf::RepeatedPtrField<std::string>;

std::string compress_frame(const void* data, std::size_t size) {
  const std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> context(ZSTD_createCCtx(), ZSTD_freeCCtx);
  if (!context) throw std::bad_alloc();
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_checksumFlag, 1);
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_compressionLevel, 1);
  std::string frame(ZSTD_compressBound(size), '\0');
  const std::size_t written = ZSTD_compress2(context.get(), frame.data(), frame.size(), data, size);
  if (ZSTD_isError(written) != 0) throw std::bad_alloc();
  return frame.substr(0, written);
}

std::size_t frame_size(const std::string& frame, std::size_t limit) {
  const auto size = ZSTD_getFrameContentSize(frame.data(), frame.size());
  // A zstd block of four bytes gives 128 KiB at most.
  constexpr std::size_t kHighestRatio = 32768;
  if (size > limit || size > frame.size() * kHighestRatio) throw Error("a compressed part has an impossible size");
  return size;
}

void decompress_frame(const std::string& frame, void* data, std::size_t size) {
  if (ZSTD_decompress(data, size, frame.data(), frame.size()) != size) throw Error("a checksum does not match");
}

void pack_column(std::span<const std::uint32_t> column, Pieces& pieces) {
  for (std::size_t first = 0; first < column.size(); first += kPieceEntries) pieces.Add();
  if (std::cmp_greater(pieces.size(), kMostPieces)) {
    throw Error("the per-tile figures are above the limit of 8 GiB for a saved profile", "use the original files");
  }
  tbb::parallel_for(0, pieces.size(), [&](int index) {
    const auto rest = column.subspan(static_cast<std::size_t>(index) * kPieceEntries);
    pieces[index] = compress_frame(rest.data(), std::min(rest.size(), kPieceEntries) * sizeof(std::uint32_t));
  });
}

std::vector<std::uint32_t> unpack_column(const Pieces& pieces) {
  if (std::cmp_greater(pieces.size(), kMostPieces)) throw Error("it has too many per-tile figures");
  std::vector<std::size_t> starts = {0};
  for (const std::string& piece : pieces) {
    starts.push_back(starts.back() +
                     (frame_size(piece, kPieceEntries * sizeof(std::uint32_t)) / sizeof(std::uint32_t)));
  }
  std::vector<std::uint32_t> column(starts.back());
  tbb::parallel_for(std::size_t{0}, starts.size() - 1, [&](std::size_t index) {
    decompress_frame(pieces[static_cast<int>(index)], column.data() + starts[index],
                     (starts[index + 1] - starts[index]) * sizeof(std::uint32_t));
  });
  return column;
}

void pack_profile(const Profile& profile, const Settings& settings, pfit::Packed& packed) {
  const std::string body = encode_body(profile, settings);
  packed.set_body(compress_frame(body.data(), body.size()));
  pack_column(profile.tile_pool.amounts, *packed.mutable_amounts());
  pack_column(profile.tile_pool.tiles, *packed.mutable_tiles());
}

SavedProfile unpack_profile(const pfit::Packed& packed) {
  SavedProfile saved;
  TilePool pool;
  const auto unpack_body = [&] {
    std::string body(frame_size(packed.body(), kMostMessageBytes), '\0');
    decompress_frame(packed.body(), body.data(), body.size());
    saved = decode_body(body);
  };
  if (packed.amounts().empty()) {
    unpack_body();  // A one-tile profile loads faster than threads start.
  } else {
    tbb::parallel_invoke([&] { pool.amounts = unpack_column(packed.amounts()); },
                         [&] { pool.tiles = unpack_column(packed.tiles()); }, unpack_body);
  }
  saved.profile.tile_pool = std::move(pool);
  if (const auto fault = find_fault(saved.profile)) throw Error(*fault);
  return saved;
}

Error damaged_profile(const std::string& name, std::string_view fault) {
  return Error(fmt::format("{} is a damaged pipefit profile: {}", name, fault), "make it again with `pipefit save`");
}

}  // namespace

std::string encode_profile(const Profile& profile, const Settings& settings, const TrainingVariant& training) {
  pfit::File file;
  file.set_magic(kMagic);
  file.set_version(kVersion);
  pack_profile(profile, settings, *file.mutable_profile());
  if (const auto* other = std::get_if<Profile>(&training)) pack_profile(*other, settings, *file.mutable_training());
  if (const auto* refusal = std::get_if<std::string>(&training)) file.set_training_refusal(*refusal);
  if (file.ByteSizeLong() > kMostMessageBytes) {
    throw Error("the profile is above the limit of 2 GiB for a saved one", "use the original files instead");
  }
  return file.SerializeAsString();
}

SavedProfile decode_profile(std::string_view bytes, const std::string& name, bool for_training) {
  if (!is_saved_profile(bytes)) throw Error(name + " is not a pipefit profile", "make one with `pipefit save`");
  pfit::File file;
  const bool parsed =
      bytes.size() <= kMostMessageBytes && file.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()));
  if (file.version() > kVersion) {
    throw Error(fmt::format("{} has format version {}, and this pipefit reads up to version {}", name, file.version(),
                            kVersion),
                "use a newer pipefit, or save the model again with this one");
  }
  if (!parsed || file.version() == 0 || !file.has_profile()) throw damaged_profile(name, "it is cut off or garbled");
  if (for_training && !file.training_refusal().empty()) {
    throw failure("saved_without_training", {name, file.training_refusal()});
  }
  try {
    return unpack_profile(for_training && file.has_training() ? file.training() : file.profile());
  } catch (const Error& error) {
    throw damaged_profile(name, error.what());
  }
}

bool is_saved_profile(std::string_view head) {
  return head.starts_with(fmt::format("\n{}{}", static_cast<char>(kMagic.size()), kMagic));
}

void save_profile(const Profile& profile, const std::filesystem::path& path) {
  write_file(path, encode_profile(profile));
}

Profile load_profile(const std::filesystem::path& path) {
  return decode_profile(MappedFile(path).bytes(), path.string()).profile;
}

}  // namespace pipefit
