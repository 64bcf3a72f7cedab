#pragma once

#include <stdexcept>

#include "sluice/export.h"

namespace sluice {

// The base of everything that sluice throws. The message names the cause.
class SLUICE_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A model's files are missing, damaged or of a kind that is not implemented.
class SLUICE_API CheckpointError : public Error {
 public:
  using Error::Error;
};

// The options are invalid, or this model cannot run with them on this device.
class SLUICE_API PlanError : public Error {
 public:
  using Error::Error;
};

// One request is invalid or failed. The engine and other requests are unharmed.
class SLUICE_API RequestError : public Error {
 public:
  using Error::Error;
};

// `max_queued_requests` wait already. The same request may succeed later.
class SLUICE_API QueueFullError : public RequestError {
 public:
  using RequestError::RequestError;
};

// The device or its runtime is missing, failed or ran out of memory.
class SLUICE_API DeviceError : public Error {
 public:
  using Error::Error;
};

}  // namespace sluice
