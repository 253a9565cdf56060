#include "read/input/unpack.h"

#include <fmt/format.h>
#include <unistd.h>
#include <zlib.h>
#include <zstd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <fstream>
#include <new>
#include <optional>
#include <system_error>
#include <utility>
#include <vector>

#include "core/command_files.h"
#include "core/failure.h"
#include "core/task.h"
#include "core/temporary.h"
#include "pipefit/core/bytes.h"
#include "pipefit/core/error.h"

namespace pipefit {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kChunkBytes = std::size_t{256} << 10U;
constexpr Bytes kMostUnpackedBytes = Bytes{8} << 30U;
constexpr std::size_t kMostNeighbours = 10000;
constexpr std::string_view kGzipMagic = "\x1f\x8b\x08";
constexpr std::string_view kZstdMagic = "\x28\xb5\x2f\xfd";
constexpr std::string_view kParallelZstdMagic = "\x50\x2a\x4d\x18";

/// Reads a file, a pipe or standard input a chunk at a time.
class ChunkSource {
 public:
  ChunkSource(const fs::path& path, std::string name)
      : name_(std::move(name)),
        file_(path == "-" ? ::fdopen(::dup(STDIN_FILENO), "rb") : std::fopen(path.c_str(), "rbe"), &close) {
    if (!file_) fail();
    declare_input(path == "-" ? "/dev/stdin" : path);
    std::error_code no_size;
    const auto size = fs::file_size(path, no_size);
    if (!no_size) progress_.emplace("unpacking " + name_, static_cast<std::int64_t>(size));
  }

  /// Empty at the end.
  std::string_view next() {
    const std::size_t size = std::fread(buffer_.data(), 1, buffer_.size(), file_.get());
    if (std::ferror(file_.get()) != 0) fail();
    if (progress_) progress_->advance(static_cast<std::int64_t>(size));
    return {buffer_.data(), size};
  }

 private:
  static void close(std::FILE* file) { static_cast<void>(std::fclose(file)); }

  [[noreturn]] void fail() const {
    const int problem = errno;
    throw failure("cannot_read", {name_, std::generic_category().message(problem)});
  }

  std::string name_;
  std::unique_ptr<std::FILE, void (*)(std::FILE*)> file_;
  std::vector<char> buffer_ = std::vector<char>(kChunkBytes);
  std::optional<Task> progress_;  ///< None for a pipe, whose length is unknown.
};

class ChunkSink {
 public:
  ChunkSink(const fs::path& path, std::string name)
      : path_(path), name_(std::move(name)), file_(path, std::ios::binary) {}

  void write(std::string_view bytes) {
    written_ += std::ssize(bytes);
    if (written_ > kMostUnpackedBytes) {
      throw Error(fmt::format("{} unpacks to more than the limit of {}", name_, format_bytes(kMostUnpackedBytes)),
                  "give the path of an uncompressed file, which has no such limit");
    }
    if (!file_.write(bytes.data(), static_cast<std::streamsize>(bytes.size())).flush()) {
      const int problem = errno;
      throw Error(
          fmt::format("cannot unpack {} to {}: {}", name_, path_.string(), std::generic_category().message(problem)),
          problem == EFBIG ? "raise the limit on a file's size (ulimit -f)" : "free some space there, or set TMPDIR");
    }
  }

 private:
  fs::path path_;
  std::string name_;
  std::ofstream file_;
  Bytes written_ = 0;
};

Error bad_archive(const std::string& name, std::string_view problem) {
  return Error(fmt::format("cannot decompress {}: {}", name, problem), "copy or compress the file again");
}

void copy_gzip(std::string_view chunk, ChunkSource& source, ChunkSink& sink, const std::string& name) {
  z_stream stream{};
  constexpr int kGzipWindow = MAX_WBITS + 16;
  if (inflateInit2(&stream, kGzipWindow) != Z_OK) throw std::bad_alloc();
  const std::unique_ptr<z_stream, decltype(&inflateEnd)> cleanup(&stream, inflateEnd);
  std::vector<char> buffer(kChunkBytes);
  int status = Z_OK;
  for (; !chunk.empty(); chunk = source.next()) {
    stream.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(chunk.data()));
    stream.avail_in = static_cast<uInt>(chunk.size());
    while (stream.avail_in > 0) {
      if (status == Z_STREAM_END) inflateReset(&stream);  // Several members may follow one another.
      stream.next_out = reinterpret_cast<Bytef*>(buffer.data());
      stream.avail_out = static_cast<uInt>(buffer.size());
      status = inflate(&stream, Z_NO_FLUSH);
      if (status != Z_OK && status != Z_STREAM_END) throw bad_archive(name, "its gzip data is damaged");
      sink.write({buffer.data(), buffer.size() - stream.avail_out});
    }
  }
  if (status != Z_STREAM_END) throw bad_archive(name, "it is cut off");
}

void copy_zstd(std::string_view chunk, ChunkSource& source, ChunkSink& sink, const std::string& name) {
  const std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> context(ZSTD_createDCtx(), ZSTD_freeDCtx);
  if (!context) throw std::bad_alloc();
  std::vector<char> buffer(kChunkBytes);
  std::size_t awaited = 0;
  for (; !chunk.empty(); chunk = source.next()) {
    for (ZSTD_inBuffer input{chunk.data(), chunk.size(), 0}; input.pos < input.size;) {
      ZSTD_outBuffer output{buffer.data(), buffer.size(), 0};
      awaited = ZSTD_decompressStream(context.get(), &output, &input);
      if (ZSTD_isError(awaited) != 0) throw bad_archive(name, ZSTD_getErrorName(awaited));
      sink.write({buffer.data(), output.pos});
    }
  }
  if (awaited != 0) throw bad_archive(name, "it is cut off");
}

void copy_unpacked(const fs::path& from, const std::string& name, const fs::path& to) {
  ChunkSource source(from, name);
  ChunkSink sink(to, name);
  std::string_view chunk = source.next();
  if (chunk.starts_with(kGzipMagic)) {
    copy_gzip(chunk, source, sink, name);
  } else if (is_compressed(chunk)) {
    copy_zstd(chunk, source, sink, name);
  } else {
    for (; !chunk.empty(); chunk = source.next()) sink.write(chunk);
  }
}

/// A path called `name` in a new temporary folder.
Unpacked temporary_place(const fs::path& name) {
  const auto folder = std::make_shared<ScratchFolder>();
  return {.path = folder->path() / name, .owner = folder};
}

bool has_packed_suffix(const fs::path& path) {
  return path.extension() == ".gz" || path.extension() == ".zst" || path.extension() == ".zstd";
}

fs::path unpacked_name(const fs::path& path) { return has_packed_suffix(path) ? path.stem() : path.filename(); }

/// The entries of a folder in name order, so that a plain file comes before its compressed twin.
std::vector<fs::path> entries_of(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    if (entries.size() == kMostNeighbours) return {};
    entries.push_back(entry->path());
  }
  std::ranges::sort(entries);
  return entries;
}

/// Gives `to` each of the entries: decompressed if `wanted` says so, else as a link.
void mirror_entries(const std::vector<fs::path>& entries, const fs::path& to, const auto& wanted) {
  std::error_code ignored;
  for (const fs::path& entry : entries) {
    if (!has_packed_suffix(entry)) {
      fs::create_symlink(fs::absolute(entry), to / entry.filename(), ignored);
    } else if (wanted(entry.stem().string()) && fs::is_regular_file(entry, ignored) &&
               !fs::exists(fs::symlink_status(to / entry.stem(), ignored))) {
      copy_unpacked(entry, entry.string(), to / entry.stem());
    }
  }
}

/// Whether a reader of the file `name` also reads `other`.
bool is_companion(const fs::path& name, const std::string& other) {
  if (name.extension() == ".pop") return other == "debug.cbor";
  if (name.extension() == ".cbor") return other.ends_with(".pop");
  return other == name.stem().string() + "-buffer-assignment.txt" ||
         name.string() == fs::path(other).stem().string() + "-buffer-assignment.txt";
}

}  // namespace

bool is_compressed(std::string_view head) {
  return head.starts_with(kGzipMagic) || head.starts_with(kZstdMagic) || head.starts_with(kParallelZstdMagic);
}

Unpacked unpack_stream(const fs::path& path, const std::string& name) {
  if (path == "-" && ::isatty(STDIN_FILENO) != 0) throw failure("standard_input_is_terminal");
  Unpacked unpacked = temporary_place("stdin");
  copy_unpacked(path, name, unpacked.path);
  return unpacked;
}

Unpacked unpack_file(const fs::path& path) {
  const fs::path name = unpacked_name(path);
  Unpacked unpacked = temporary_place(name);
  copy_unpacked(path, path.string(), unpacked.path);
  mirror_entries(entries_of(path.has_parent_path() ? path.parent_path() : "."), unpacked.path.parent_path(),
                 [&](const std::string& other) { return is_companion(name, other); });
  return unpacked;
}

Unpacked unpack_folder(const fs::path& path) {
  const std::vector<fs::path> entries = entries_of(path);
  // Only what a reader of folders could want: a data set or an archive may lie there too.
  const auto wanted = [](const std::string& name) {
    const fs::path type = fs::path(name).extension();
    return type == ".pop" || type == ".cbor" || type == ".pb" || (name.starts_with("module_") && type == ".txt") ||
           name == "config.json";
  };
  const auto is_packed = [&](const fs::path& entry) {
    std::error_code ignored;
    return has_packed_suffix(entry) && wanted(entry.stem().string()) && !fs::exists(path / entry.stem(), ignored);
  };
  if (std::ranges::none_of(entries, is_packed)) return {};
  Unpacked unpacked = temporary_place(fs::weakly_canonical(path / "x").parent_path().filename());
  fs::create_directory(unpacked.path);
  mirror_entries(entries, unpacked.path, wanted);
  return unpacked;
}

}  // namespace pipefit
