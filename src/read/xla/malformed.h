#pragma once

#include <stdexcept>

namespace pipefit::xla {

/// A fault in a dump. The reader catches it and adds the file's name and what to do.
class Malformed : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Its message already says that the file ends too soon.
class CutOff : public Malformed {
 public:
  using Malformed::Malformed;
};

}  // namespace pipefit::xla
