#include "pipefit/runtime/session.h"

#include <fmt/format.h>
#include <malloc.h>
#include <onnxruntime_cxx_api.h>
#include <onnxruntime_session_options_config_keys.h>
#include <tbb/parallel_for.h>

#include <algorithm>
#include <mutex>
#include <unordered_set>
#include <utility>

#include "core/failure.h"
#include "core/temporary.h"
#include "pipefit/core/log.h"
#include "pipefit/core/text.h"
#include "pipefit/graph/extract.h"
#include "pipefit/runtime/failure.h"
#include "runtime/session/metered_allocator.h"
#include "runtime/session/node_times.h"
#include "runtime/session/pinned_graph.h"
#include "runtime/session/providers.h"

namespace pipefit {
namespace {

ONNXTensorElementDataType runtime_type(std::int32_t type) { return static_cast<ONNXTensorElementDataType>(type); }

/// ONNX Runtime takes ONNX's number for every type, but reports numbers of its own for the two-bit ones.
std::int32_t model_type(ONNXTensorElementDataType type) {
  if (type == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT2) return onnx::TensorProto::UINT2;
  if (type == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT2) return onnx::TensorProto::INT2;
  return type;
}

/// The value refers to the tensor's memory.
Ort::Value borrow(const Tensor& tensor, const OrtMemoryInfo* place) {
  const TensorLayout& layout = tensor.layout();
  return Ort::Value::CreateTensor(place, tensor.bytes().data(), tensor.bytes().size(), layout.shape.data(),
                                  layout.shape.size(), runtime_type(layout.type));
}

Ort::SessionOptions runtime_options(const SessionOptions& options) {
  Ort::SessionOptions settings;
  settings.SetIntraOpNumThreads(options.threads);
  settings.SetInterOpNumThreads(1);
  settings.SetExecutionMode(ORT_SEQUENTIAL);
  settings.DisableCpuMemArena();
  settings.DisableMemPattern();
  settings.AddConfigEntry(kOrtSessionOptionsConfigUseEnvAllocators, "1");
  // A stage that waits must leave its cores to the others.
  settings.AddConfigEntry(kOrtSessionOptionsConfigForceSpinningStop, "1");
  settings.SetGraphOptimizationLevel(options.optimize ? ORT_ENABLE_ALL : ORT_DISABLE_ALL);
  settings.AddConfigEntry(kOrtSessionOptionsConfigDisablePrepacking, options.optimize ? "0" : "1");
  append_provider(settings, options.provider);
  return settings;
}

/// An input with an initialiser is an optional one, which would keep ONNX Runtime from treating it as constant.
void drop_initialized_inputs(onnx::ModelProto& model) {
  std::unordered_set<std::string_view> initialized;
  for (const onnx::TensorProto& initializer : model.graph().initializer()) initialized.insert(initializer.name());
  auto& inputs = *model.mutable_graph()->mutable_input();
  inputs.erase(std::remove_if(inputs.begin(), inputs.end(),
                              [&](const onnx::ValueInfoProto& input) { return initialized.contains(input.name()); }),
               inputs.end());
  model.set_ir_version(std::max<std::int64_t>(model.ir_version(), onnx::IR_VERSION_2019_1_22));
}

/// Anchors are in the default domain, which a model of other operators need not import.
void import_default_domain(onnx::ModelProto& model) {
  const auto is_default = [](const auto& opset) { return opset.domain().empty() || opset.domain() == "ai.onnx"; };
  if (std::ranges::none_of(model.opset_import(), is_default)) model.add_opset_import()->set_version(17);
}

/// ONNX Runtime gets the model as bytes, so it cannot follow a reference from an attribute or a subgraph to a file.
void embed_nested_tensors(onnx::GraphProto& graph, const WeightSource& source) {
  const auto embed = [&](onnx::TensorProto& tensor) {
    if (tensor.data_location() != onnx::TensorProto::EXTERNAL) return;
    tensor = to_initializer(tensor.name(), load_weight(tensor, source, Meter()));
  };
  for (onnx::NodeProto& node : *graph.mutable_node()) graph::for_each_stored_tensor(node, embed);
  for (onnx::SparseTensorProto& sparse : *graph.mutable_sparse_initializer()) {
    embed(*sparse.mutable_values());
    embed(*sparse.mutable_indices());
  }
}

/// 0 where the C library does not say.
Bytes heap_in_use() {
#if defined(__GLIBC__) && (__GLIBC__ > 2 || __GLIBC_MINOR__ >= 33)
  const struct mallinfo2 heap = ::mallinfo2();
  return static_cast<Bytes>(heap.uordblks + heap.hblkhd);
#else
  return 0;
#endif
}

std::vector<const char*> c_strings(const std::vector<std::string>& names) {
  std::vector<const char*> pointers(names.size());
  std::ranges::transform(names, pointers.begin(), &std::string::c_str);
  return pointers;
}

}  // namespace

struct Session::State {
  explicit State(const Meter& stage_meter) : meter(stage_meter), allocator(stage_meter) {}

  void feed_weights(onnx::GraphProto& graph, const WeightSource& source);
  void create_with_own_weights(onnx::ModelProto& model, const WeightSource& source, Ort::SessionOptions& settings);
  void create(onnx::ModelProto& model, const Ort::SessionOptions& settings);
  void load(const std::string& bytes, const Ort::SessionOptions& settings);
  Tensor take_output(const Ort::Value& value, const std::string& name);
  [[noreturn]] void fail(const std::string& action, const Ort::Exception& error);

  // In the order of construction: a member may use those above it.
  Ort::Env environment{ORT_LOGGING_LEVEL_FATAL, "pipefit"};
  Meter meter;
  MeteredAllocator allocator;
  std::optional<ScratchFolder> profile_folder;
  int nodes = 0;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::vector<std::string> feeds;  ///< The inputs, then the weights that are fed.
  std::vector<const char*> feed_names;
  std::vector<const char*> output_names;
  std::vector<std::optional<Tensor>> bound_outputs;
  std::vector<Tensor> weights;
  std::vector<Ort::Value> weight_values;
  Ort::Session session{nullptr};
};

void Session::State::feed_weights(onnx::GraphProto& graph, const WeightSource& source) {
  constexpr Bytes kWorthThreads = Bytes{8} << 20;
  const std::vector<onnx::TensorProto> initializers = feed_initializers(graph);
  Bytes bytes = 0;
  for (const onnx::TensorProto& initializer : initializers) {
    feeds.push_back(initializer.name());
    weights.push_back(meter.allocate(layout_of(initializer)));
    weight_values.push_back(borrow(weights.back(), allocator.memory_info()));
    bytes += std::ssize(weights.back().bytes());
  }
  const auto load_one = [&](std::size_t index) { load_weight(initializers[index], source, weights[index].bytes()); };
  if (bytes >= kWorthThreads) {
    tbb::parallel_for(std::size_t{0}, weights.size(), load_one);
  } else {
    for (std::size_t index = 0; index < weights.size(); ++index) load_one(index);
  }
}

/// ONNX Runtime copies these weights, and whatever it folds from them, past the registered allocator. So what it keeps
/// is read from the C library's heap, while no other session is being made this way.
void Session::State::create_with_own_weights(onnx::ModelProto& model, const WeightSource& source,
                                             Ort::SessionOptions& settings) {
  static std::mutex heap_mutex;
  const std::scoped_lock lock(heap_mutex);
  const Bytes heap_before = heap_in_use();
  const Bytes metered_before = meter.in_use();
  const Meter handed_over;
  {
    std::vector<std::string> names;
    std::vector<Tensor> originals;
    std::vector<Ort::Value> values;
    for (const onnx::TensorProto& initializer : model.graph().initializer()) {
      if (initializer.data_location() != onnx::TensorProto::EXTERNAL) continue;
      names.push_back(initializer.name());
      values.push_back(
          borrow(originals.emplace_back(load_weight(initializer, source, handed_over)), allocator.memory_info()));
    }
    if (!names.empty()) settings.AddExternalInitializers(names, values);
    create(model, settings);
  }
  const Bytes growth = heap_before > 0 ? heap_in_use() - heap_before : handed_over.peak();
  const Bytes kept = std::max<Bytes>(growth - (meter.in_use() - metered_before), 0);
  weights.push_back(meter.adopt(Tensor({onnx::TensorProto::UINT8, {kept}}, nullptr)));
}

void Session::State::create(onnx::ModelProto& model, const Ort::SessionOptions& settings) {
  bool widened = false;
  while (!session) {
    try {
      load(model.SerializeAsString(), settings);
    } catch (const Ort::Exception& error) {
      if (drop_anchors(*model.mutable_graph(), error.what())) {
        log_warning("the types in a stage keep its order from being pinned, so its memory may differ from the plan's");
      } else if (std::exchange(widened, true) || !widen_half_casts(*model.mutable_graph(), error.what())) {
        throw;
      }
    }
  }
}

void Session::State::load(const std::string& bytes, const Ort::SessionOptions& settings) {
  // A session keeps the allocator that the process's one environment had when it was created.
  static std::mutex environment_mutex;
  const std::scoped_lock lock(environment_mutex);
  environment.RegisterAllocator(&allocator);
  try {
    session = Ort::Session(environment, bytes.data(), bytes.size(), settings);
  } catch (...) {
    environment.UnregisterAllocator(allocator.memory_info());
    throw;
  }
  environment.UnregisterAllocator(allocator.memory_info());
}

Tensor Session::State::take_output(const Ort::Value& value, const std::string& name) {
  if (!value.HasValue() || !value.IsTensor() ||
      value.GetTensorTypeAndShapeInfo().GetElementType() == ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING) {
    throw failure("tensor_cannot_leave_stage", {name});
  }
  const Ort::TensorTypeAndShapeInfo info = value.GetTensorTypeAndShapeInfo();
  TensorLayout layout{model_type(info.GetElementType()), info.GetShape()};
  const void* const data = value.GetTensorRawData();
  if (const std::optional<Tensor> block = allocator.share(data)) return block->viewed_as(std::move(layout));
  // An input or a weight that is also an output.
  Tensor copy = meter.allocate(std::move(layout));
  std::copy_n(static_cast<const std::byte*>(data), copy.bytes().size(), copy.bytes().data());
  return copy;
}

void Session::State::fail(const std::string& action, const Ort::Exception& error) {
  allocator.rethrow_failure();
  std::string message(trim(error.what()));
  std::ranges::replace(message, '\n', ' ');
  throw failure(
      "onnxruntime_failed",
      {action, message, error.GetOrtErrorCode() == ORT_NOT_IMPLEMENTED ? Note{"no_kernel"} : Note{"check_inputs"}});
}

Session::Session(onnx::ModelProto model, const WeightSource& weights, const Meter& meter, const SessionOptions& options)
    : state_(std::make_unique<State>(meter)) {
  State& state = *state_;
  drop_initialized_inputs(model);
  onnx::GraphProto& graph = *model.mutable_graph();
  for (const onnx::ValueInfoProto& input : graph.input()) state.inputs.push_back(input.name());
  for (const onnx::ValueInfoProto& output : graph.output()) state.outputs.push_back(output.name());
  state.bound_outputs.resize(state.outputs.size());
  state.feeds = state.inputs;
  state.nodes = graph.node_size();
  if (state.outputs.empty()) return;  // Nothing that it computes can be seen, and ONNX Runtime refuses it.
  try {
    Ort::SessionOptions settings = runtime_options(options);
    if (options.time_nodes) {
      name_nodes_by_position(graph);
      settings.EnableProfiling((state.profile_folder.emplace().path() / "nodes").c_str());
    }
    lift_constants(graph);
    embed_nested_tensors(graph, weights);
    // Only a weight that ONNX Runtime owns can be prepacked, or moved to a device once and for all.
    const bool owns_weights = options.optimize || !is_cpu_provider(options.provider);
    if (!owns_weights) state.feed_weights(graph, weights);
    if (!options.optimize) {
      import_default_domain(model);
      hide_shapes(graph);
      pin_order(graph, options.time_nodes);
    }
    if (owns_weights) {
      state.create_with_own_weights(model, weights, settings);
    } else {
      state.create(model, settings);
    }
  } catch (const Ort::Exception& error) {
    state.fail("load the model", error);
  }
  state.feed_names = c_strings(state.feeds);
  state.output_names = c_strings(state.outputs);
}

Session::~Session() = default;
Session::Session(Session&&) noexcept = default;
Session& Session::operator=(Session&&) noexcept = default;

const std::vector<std::string>& Session::inputs() const { return state_->inputs; }

const std::vector<std::string>& Session::outputs() const { return state_->outputs; }

std::vector<Tensor> Session::run(std::span<const Tensor> inputs, const std::stop_token& stop) {
  State& state = *state_;
  if (inputs.size() != state.inputs.size()) {
    throw Error(fmt::format("the model takes {}, not {}", count_of(std::ssize(state.inputs), "input"), inputs.size()));
  }
  std::vector<Tensor> outputs;
  if (state.outputs.empty()) return outputs;
  try {
    std::vector<Ort::Value> borrowed;
    std::vector<const OrtValue*> feeds;
    feeds.reserve(state.feeds.size());
    for (const Tensor& input : inputs)
      feeds.push_back(borrowed.emplace_back(borrow(input, state.allocator.memory_info())));
    feeds.insert(feeds.end(), state.weight_values.begin(), state.weight_values.end());

    Ort::RunOptions run_options;
    const std::stop_callback terminate(stop, [&] { run_options.SetTerminate(); });
    std::vector<Ort::Value> values;
    values.reserve(state.outputs.size());
    for (const std::optional<Tensor>& bound : state.bound_outputs) {
      values.push_back(bound ? borrow(*bound, state.allocator.memory_info()) : Ort::Value(nullptr));
    }
    std::vector<OrtValue*> fetched(values.begin(), values.end());
    Ort::ThrowOnError(Ort::GetApi().Run(state.session, run_options, state.feed_names.data(), feeds.data(), feeds.size(),
                                        state.output_names.data(), fetched.size(), fetched.data()));
    for (std::size_t index = 0; index < values.size(); ++index) {
      if (!state.bound_outputs[index]) values[index] = Ort::Value(fetched[index]);
    }
    for (std::size_t index = 0; index < values.size(); ++index) {
      const std::optional<Tensor>& bound = state.bound_outputs[index];
      outputs.push_back(bound ? *bound : state.take_output(values[index], state.outputs[index]));
    }
  } catch (const Ort::Exception& error) {
    throw_if_stopped(stop);
    state.fail("run the model", error);
  }
  return outputs;
}

void Session::bind_output(const std::string& name, Tensor into) {
  const auto found = std::ranges::find(state_->outputs, name);
  if (found == state_->outputs.end()) throw Error(fmt::format("the model has no output '{}'", name));
  state_->bound_outputs[found - state_->outputs.begin()] = std::move(into);
}

std::vector<double> Session::node_seconds() {
  if (!state_->profile_folder) return std::vector<double>(state_->nodes);
  Ort::AllocatorWithDefaultOptions names;
  return read_node_times(state_->session.EndProfilingAllocated(names).get(), state_->nodes);
}

}  // namespace pipefit
