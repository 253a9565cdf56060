#include "pipefit/runtime/tensor.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <climits>
#include <map>
#include <mutex>
#include <new>
#include <utility>

#if __has_include(<malloc.h>)
#include <malloc.h>
#endif

#include "core/failure.h"
#include "pipefit/graph/tensor_data.h"
#include "pipefit/runtime/failure.h"

namespace pipefit {
namespace {

constexpr std::size_t kAlignment = 64;  // What ONNX Runtime's kernels expect.

std::shared_ptr<std::byte> allocate_aligned(std::size_t size) {
  // Some of its kernels read a little past the end. Aligning by hand also spares the C library's aligned
  // allocation, whose leftovers keep a freed block from being used again for the same size.
  std::size_t space = size + (2 * kAlignment);
  std::shared_ptr<void> block(::operator new(space), [](void* memory) { ::operator delete(memory); });
  void* start = block.get();
  std::align(kAlignment, size, start, space);
  return {std::move(block), static_cast<std::byte*>(start)};
}

}  // namespace

std::int64_t TensorLayout::elements() const { return graph::element_count(shape); }

Bytes TensorLayout::bytes() const {
  if (graph::element_bits(type) == 0) {
    throw Error(fmt::format("a tensor of type {} cannot enter or leave a stage", graph::element_name(type)),
                "only numeric and boolean tensors can");
  }
  return graph::tensor_bytes(type, shape);
}

std::string TensorLayout::text() const {
  return fmt::format("{}[{}]", graph::element_name(type), fmt::join(shape, ","));
}

Tensor::Tensor(TensorLayout layout) : Tensor(std::move(layout), nullptr) { data_ = allocate_aligned(size_); }

Tensor::Tensor(TensorLayout layout, std::shared_ptr<std::byte> data)
    : layout_(std::move(layout)), data_(std::move(data)), size_(static_cast<std::size_t>(layout_.bytes())) {}

Tensor Tensor::viewed_as(TensorLayout layout) const {
  Tensor view(std::move(layout), data_);
  if (view.size_ > size_) throw Error(fmt::format("cannot view {} as {}", layout_.text(), view.layout_.text()));
  view.charge_ = charge_;
  return view;
}

Tensor Tensor::rows(std::int64_t first, std::int64_t count) const {
  if (layout_.shape.empty() || first < 0 || count < 0 || first + count > layout_.shape.front()) {
    throw Error(fmt::format("{} has no rows {} to {}", layout_.text(), first, first + count));
  }
  TensorLayout part = layout_;
  part.shape.front() = first;
  if (part.elements() * graph::element_bits(part.type) % 8 != 0) {
    throw Error(fmt::format("the rows of {} do not start on whole bytes", layout_.text()));
  }
  const Bytes offset = part.bytes();
  part.shape.front() = count;
  Tensor view(std::move(part), std::shared_ptr<std::byte>(data_, data_.get() + offset));
  view.charge_ = charge_;
  return view;
}

Tensor Tensor::uncharged() const {
  Tensor copy = *this;
  copy.charge_.reset();
  return copy;
}

struct Meter::Count {
  std::optional<Bytes> limit;
  std::mutex mutex;
  Bytes in_use = 0;
  Bytes peak = 0;
  std::mutex adopted_mutex;
  std::map<std::pair<const std::byte*, std::size_t>, std::weak_ptr<const void>> adopted;
};

class Meter::Charge {
 public:
  Charge(std::shared_ptr<Count> count, Bytes bytes) : count_(std::move(count)), bytes_(bytes) {
    const std::scoped_lock lock(count_->mutex);
    if (count_->limit && bytes > *count_->limit - count_->in_use) {
      throw failure<OutOfMemory>("out_of_memory", {bytes, count_->in_use, *count_->limit});
    }
    count_->in_use = checked_add(count_->in_use, bytes);
    count_->peak = std::max(count_->peak, count_->in_use);
  }
  ~Charge() {
    const std::scoped_lock lock(count_->mutex);
    count_->in_use -= bytes_;
  }
  Charge(const Charge&) = delete;
  Charge& operator=(const Charge&) = delete;

 private:
  std::shared_ptr<Count> count_;
  Bytes bytes_;
};

Meter::Meter(std::optional<Bytes> limit) : count_(std::make_shared<Count>()) { count_->limit = limit; }

Tensor Meter::allocate(TensorLayout layout) const {
  auto charge = std::make_shared<const Charge>(count_, layout.bytes());
  Tensor tensor(std::move(layout));
  tensor.charge_ = std::move(charge);
  return tensor;
}

Tensor Meter::adopt(const Tensor& tensor) const {
  Tensor adopted = tensor;
  adopted.charge_ = std::make_shared<const Charge>(count_, std::ssize(tensor.bytes()));
  return adopted;
}

Tensor Meter::adopt_once(const Tensor& tensor) const {
  const std::scoped_lock lock(count_->adopted_mutex);
  std::weak_ptr<const void>& known = count_->adopted[{tensor.data_.get(), tensor.size_}];
  Tensor adopted = tensor;
  adopted.charge_ = known.lock();
  if (!adopted.charge_) adopted = adopt(tensor);
  known = adopted.charge_;
  return adopted;
}

Bytes Meter::in_use() const {
  const std::scoped_lock lock(count_->mutex);
  return count_->in_use;
}

Bytes Meter::peak() const {
  const std::scoped_lock lock(count_->mutex);
  return count_->peak;
}

void keep_freed_memory() {
#ifdef __GLIBC__
  constexpr int kLargestHeapBlock = 32 << 20;  // The most that glibc allows.
  ::mallopt(M_MMAP_THRESHOLD, kLargestHeapBlock);
  ::mallopt(M_TOP_PAD, 2 * kLargestHeapBlock);
  ::mallopt(M_TRIM_THRESHOLD, INT_MAX);
#endif
}

}  // namespace pipefit
