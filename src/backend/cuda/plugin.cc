#include "backend/plugin.h"

#include "backend/cuda/cuda_backend.h"

extern "C" SLUICE_API const sluice::Plugin sluice_plugin = {
    .version = SLUICE_VERSION,
    .find_device = sluice::cuda::find_device,
    .make_backend = sluice::cuda::make_backend};
