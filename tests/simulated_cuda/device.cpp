// A "cuda" device for a CPU build of torch. Tensors carry CUDA's real dispatch keys, so autocast
// and autograd treat them as a GPU's. Their memory is the host's, and the CPU's kernels do the work.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <set>

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::DeviceType;
using c10::DispatchKey;
using c10::Storage;
using c10::Stream;
using std::optional;

// device.py reads and writes this, as `Counters`.
struct Counters {
  std::atomic<int64_t> live, peak, limit, waits, warns_of_waits;
};
extern "C" {
Counters counters;
}

namespace {

const Device GPU(DeviceType::CUDA, 0);
const Device HOST(DeviceType::CPU);

void note_wait() {
  counters.waits++;
  if (counters.warns_of_waits) TORCH_WARN("called a synchronizing CUDA operation");
}

// Memory.

struct Block {
  Storage host;
  int64_t bytes;
};

void free_block(void* context) {
  auto* block = static_cast<Block*>(context);
  counters.live -= block->bytes;
  delete block;
}

// Count a storage of the host as the device's memory, for as long as the result lives.
c10::DataPtr adopt(Storage host) {
  int64_t bytes = host.nbytes();
  TORCH_CHECK_WITH(OutOfMemoryError, !counters.limit || counters.live + bytes <= counters.limit,
                   "CUDA out of memory. Tried to allocate ", bytes, " bytes");
  counters.live += bytes;
  counters.peak = std::max(counters.peak.load(), counters.live.load());
  void* data = host.mutable_data();
  return {data, new Block{std::move(host), bytes}, free_block, GPU};
}

struct CopyingAllocator : c10::Allocator {
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
};

struct DeviceAllocator : CopyingAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    return adopt(Storage(Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator()));
  }
} device_allocator;

std::mutex pinned_mutex;
std::set<const void*> pinned;

void free_pinned(void* data) {
  std::lock_guard lock(pinned_mutex);
  pinned.erase(data);
  std::free(data);
}

struct PinnedAllocator : CopyingAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = std::aligned_alloc(64, (bytes / 64 + 1) * 64);
    std::lock_guard lock(pinned_mutex);
    pinned.insert(data);
    return {data, data, free_pinned, HOST};
  }
} pinned_allocator;

void resize(c10::StorageImpl* storage, size_t bytes) {
  auto fresh = device_allocator.allocate(bytes);
  if (size_t kept = std::min(bytes, storage->nbytes())) {
    std::memcpy(fresh.get(), storage->data(), kept);
  }
  storage->set_data_ptr_noswap(std::move(fresh));
  storage->set_nbytes(bytes);
}

// The same memory, seen from the other side.

Tensor relabelled(const Tensor& tensor, c10::DataPtr data, c10::Allocator* owner, DispatchKey key) {
  Storage storage(Storage::use_byte_size_t(), tensor.storage().nbytes(), std::move(data), owner,
                  /*resizable=*/true);
  auto result = at::detail::make_tensor<c10::TensorImpl>(std::move(storage),
                                                         c10::DispatchKeySet(key), tensor.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                      tensor.storage_offset());
  result._set_conj(tensor.is_conj());
  result._set_neg(tensor.is_neg());
  return result;
}

Tensor on_host(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cuda()) return tensor;
  TORCH_CHECK(!tensor.numel() || tensor.storage().nbytes(),
              "CUDA error: an illegal memory access was encountered (freed storage)");
  c10::DataPtr borrowed(tensor.storage().mutable_data(), HOST);
  return relabelled(tensor, std::move(borrowed), c10::GetCPUAllocator(), DispatchKey::CPU);
}

Tensor on_device(Tensor tensor) {
  if (!tensor.defined() || !tensor.is_cpu()) return tensor;
  bool is_borrowed = tensor.storage().nbytes() && !tensor.storage().data_ptr().get_context();
  if (is_borrowed) tensor = tensor.clone();
  return relabelled(tensor, adopt(tensor.storage()), &device_allocator, DispatchKey::CUDA);
}

// Running an op.

template <typename Function>
void map_tensors(c10::IValue& value, Function function) {
  if (value.isTensor()) {
    value = function(value.toTensor());
  } else if (value.isTensorList()) {
    c10::List<Tensor> list;
    for (const Tensor& each : value.toTensorVector()) list.push_back(function(each));
    value = list;
  } else if (value.isOptionalTensorList()) {
    c10::List<optional<Tensor>> list;
    for (const auto& each : value.toOptionalTensorVector()) {
      list.push_back(each && each->defined() ? optional(function(*each)) : std::nullopt);
    }
    value = list;
  }
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

bool takes_host_tensors(const std::string& op) {
  for (const char* part : {"aten::copy_", "index", "_foreach", "ctc"}) {
    if (op.find(part) != std::string::npos) return true;
  }
  return false;
}

bool makes_host_wait(const std::string& op, const std::vector<c10::IValue>& arguments) {
  if (op == "aten::copy_") {
    bool crosses = arguments[0].toTensor().is_cuda() != arguments[1].toTensor().is_cuda();
    return crosses && !arguments[2].toBool();  // non_blocking
  }
  return op == "aten::_local_scalar_dense" || op == "aten::nonzero" || op == "aten::equal" ||
         op == "aten::masked_select";
}

// CUDA's softmax can read half and write fp32. The CPU's cannot.
void adapt_softmax(const std::string& op, c10::IValue* arguments) {
  if ((op == "aten::_softmax" || op == "aten::_log_softmax") && arguments[2].toBool()) {
    arguments[0] = arguments[0].toTensor().to(at::kFloat);
    arguments[2] = false;
  } else if (op == "aten::_softmax_backward_data" || op == "aten::_log_softmax_backward_data") {
    arguments[3] = arguments[0].toTensor().scalar_type();
  }
}

// The kernel may have resized an output, and so given it other memory.
void follow_resize(const Tensor& tensor, const Tensor& host) {
  if (host.storage().data() != tensor.storage().data()) {
    size_t bytes = host.storage().nbytes();
    if (bytes > tensor.storage().nbytes()) resize(tensor.storage().unsafeGetStorageImpl(), bytes);
    std::memcpy(tensor.storage().mutable_data(), host.storage().data(), bytes);
  }
  if (tensor.sizes() != host.sizes() || tensor.strides() != host.strides()) {
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(),
                                                        host.storage_offset());
  }
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& name = op.schema().name();
  const auto& parameters = op.schema().arguments();
  const auto& returns = op.schema().returns();
  size_t first = stack->size() - parameters.size();
  const std::vector<c10::IValue> given(stack->begin() + first, stack->end());
  c10::impl::ExcludeDispatchKeyGuard unobserved(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                                c10::autocast_dispatch_keyset | c10::python_ks);

  std::vector<std::pair<Tensor, Tensor>> written;
  for (size_t i = 0; i < parameters.size(); i++) {
    auto& value = (*stack)[first + i];
    if (value.isDevice()) value = HOST;
    map_tensors(value, [&](const Tensor& tensor) {
      if (!tensor.defined()) return tensor;
      TORCH_CHECK(tensor.is_cuda() || !tensor.dim() || takes_host_tensors(name),
                  "Expected all tensors to be on the same device, but found at least two devices, "
                  "cuda:0 and cpu! (", name, ")");
      Tensor host = on_host(tensor);
      if (tensor.is_cuda() && is_written(parameters[i])) written.emplace_back(tensor, host);
      return host;
    });
  }
  adapt_softmax(name, stack->data() + first);
  if (makes_host_wait(name, given)) note_wait();

  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);

  for (const auto& [tensor, host] : written) follow_resize(tensor, host);
  for (size_t i = 0; i < returns.size(); i++) {
    auto& value = (*stack)[first + i];
    if (!is_written(returns[i])) {
      map_tensors(value, on_device);
      continue;
    }
    for (size_t j = 0; j < parameters.size(); j++) {
      const auto* alias = parameters[j].alias_info();
      if (alias && *alias == *returns[i].alias_info()) value = given[j];
    }
  }
}

// The ops that make a tensor or choose its storage, which the host cannot do for us.

const c10::DispatchKeySet CUDA_KEYS(DispatchKey::CUDA);

Tensor empty(c10::IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>,
             optional<Device>, optional<bool>, optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &device_allocator, CUDA_KEYS,
                                   c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                     optional<at::ScalarType> dtype, optional<at::Layout>, optional<Device>,
                     optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator, CUDA_KEYS,
                                           c10::dtype_or_default(dtype));
}

Tensor& set_storage(Tensor& tensor, Storage storage, int64_t offset, c10::IntArrayRef sizes,
                    c10::IntArrayRef strides) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  if (strides.data()) {
    impl->set_sizes_and_strides(sizes, strides, offset);
  } else {
    impl->set_sizes_contiguous(sizes);
    impl->set_storage_offset(offset);
  }
  return tensor;
}

void record_stream(Tensor&, Stream) {}

// One device with one stream, whose work is always done.
struct DeviceGuard : c10::impl::NoOpDeviceGuardImpl<DeviceType::CUDA> {
  static Stream only_stream() { return Stream(Stream::DEFAULT, GPU); }

  Device getDevice() const override { return GPU; }
  Device exchangeDevice(Device) const override { return GPU; }
  Stream getStream(Device) const noexcept override { return only_stream(); }
  Stream getDefaultStream(Device) const override { return only_stream(); }
  Stream getNewStream(Device, int) const override { return only_stream(); }
  Stream getStreamFromGlobalPool(Device, bool) const override { return only_stream(); }
  Stream exchangeStream(Stream) const noexcept override { return only_stream(); }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(DeviceIndex) const override { note_wait(); }
};

}  // namespace

// Returns false if the device is full, since an exception cannot pass through ctypes.
extern "C" bool resize_storage(c10::StorageImpl* storage, size_t bytes) {
  try {
    resize(storage, bytes);
    return true;
  } catch (const c10::OutOfMemoryError&) {
    return false;
  }
}

namespace at {

struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}

  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard lock(pinned_mutex);
    return pinned.contains(data);
  }
  const Generator& getDefaultGenerator(DeviceIndex) const override {
    return detail::getDefaultCPUGenerator();
  }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

C10_REGISTER_GUARD_IMPL(CUDA, DeviceGuard);
REGISTER_ALLOCATOR(DeviceType::CUDA, &device_allocator);

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("record_stream", record_stream);

  // Views, whose CPU code suits any device.
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);

  // These have a composite kernel, which would win over the fallback and then look for CUDA's code.
  for (const char* op : {"copy_", "_softmax", "_log_softmax", "_softmax_backward_data",
                         "_log_softmax_backward_data", "native_layer_norm", "native_group_norm",
                         "convolution", "convolution_backward"}) {
    library.impl(op, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
}
