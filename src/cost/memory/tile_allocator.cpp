#include <tbb/enumerable_thread_specific.h>
#include <tbb/parallel_for.h>
#include <tbb/task_arena.h>

#include "cost/memory/allocator.h"
#include "pipefit/stage/tile_memory.h"

namespace pipefit {
namespace {

class FullestTile final : public GrowingBound {
 public:
  explicit FullestTile(const Profile& profile) : tiles_(profile) {}
  void clear() override { tiles_.clear(); }
  Bytes add(std::span<const OperationId> operations) override {
    tiles_.add(operations);
    return tiles_.fullest_tile();
  }

 private:
  TileMemory tiles_;
};

/// The compiler's live intervals hold, tile by tile, whatever the split.
class TileAllocator final : public Allocator {
 public:
  [[nodiscard]] MemoryUse memory(const StageModel& model, std::span<const OperationId> operations,
                                 int in_flight) const override {
    TileMemory tiles(model.profile());
    tiles.add(operations);
    return tiles.use(in_flight);
  }

  [[nodiscard]] std::vector<MemoryUse> memory_of_each(const StageModel& model,
                                                      std::span<const std::vector<OperationId>> sets) const override {
    std::vector<MemoryUse> uses(sets.size());
    tbb::enumerable_thread_specific<TileMemory> workers(std::cref(model.profile()));
    tbb::parallel_for(std::size_t{0}, sets.size(), [&](std::size_t index) {
      // Isolated, so that a thread which waits inside TileMemory cannot start another set on the same object.
      tbb::this_task_arena::isolate([&] {
        TileMemory& tiles = workers.local();
        tiles.clear();
        tiles.add(sets[index]);
        uses[index] = tiles.use();
        uses[index].by_tile = std::vector<Bytes>();
      });
    });
    return uses;
  }

  [[nodiscard]] std::unique_ptr<GrowingBound> own_bound(const Profile& profile) const override {
    return std::make_unique<FullestTile>(profile);
  }
  [[nodiscard]] bool bound_is_exact(int in_flight) const override { return in_flight == 1; }
  [[nodiscard]] bool is_compiled() const override { return true; }
  [[nodiscard]] bool is_by_tile() const override { return true; }
};

}  // namespace

const Allocator& tile_allocator() {
  static const TileAllocator kTiles;
  return kTiles;
}

}  // namespace pipefit
