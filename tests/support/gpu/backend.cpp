// What a CPU build of PyTorch lacks before it accepts tensors on "cuda": a guard that selects the device, and the
// answer to autograd's question of which accelerator exists.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>

using OneDevice = c10::impl::FakeGuardImpl<c10::DeviceType::CUDA>;
static const c10::impl::DeviceGuardImplRegistrar guard(c10::DeviceType::CUDA, new OneDevice());

namespace at {

class CUDAHooks final : public CUDAHooksInterface {  // the registry is asked for this very name
 public:
  explicit CUDAHooks(CUDAHooksArgs) {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return false; }
  void init() const override {}
};

REGISTER_CUDA_HOOKS(CUDAHooks)

}  // namespace at
