// cuBLASLt itself, which is loaded on first use and never linked, and what each of its products needs.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <type_traits>

#include "core/dtype.h"
#include "cuda/lt/abi.h"

namespace turnout::cuda::lt {

class Library {
  void* library_ = open();

  static void* open();
  void* find(const char* name, bool required) const;

 public:
#define TURNOUT_FIND(name, required) \
  signature::name* const name = reinterpret_cast<signature::name*>(find("cublasLt" #name, required))
  TURNOUT_FIND(Create, true);
  TURNOUT_FIND(GetStatusString, true);
  TURNOUT_FIND(GetVersion, true);
  TURNOUT_FIND(GroupedMatrixLayoutCreate, false);
  TURNOUT_FIND(Matmul, true);
  TURNOUT_FIND(MatmulAlgoGetHeuristic, true);
  TURNOUT_FIND(MatmulDescCreate, true);
  TURNOUT_FIND(MatmulDescDestroy, true);
  TURNOUT_FIND(MatmulDescSetAttribute, true);
  TURNOUT_FIND(MatmulPreferenceCreate, true);
  TURNOUT_FIND(MatmulPreferenceDestroy, true);
  TURNOUT_FIND(MatmulPreferenceSetAttribute, true);
  TURNOUT_FIND(MatrixLayoutCreate, true);
  TURNOUT_FIND(MatrixLayoutDestroy, true);
  TURNOUT_FIND(MatrixLayoutSetAttribute, true);
#undef TURNOUT_FIND
};

const Library& library();

// Fails as TURNOUT_UNSUPPORTED if the library is older. Release 13.3 is 130300.
void require_release(size_t least);

void check_status(Status status, const char* doing);

int32_t type_of(DType dtype);

// The SMs to plan for, or 0 for all.
int32_t sm_target();

// Owns a descriptor from the moment that it exists.
class Descriptor {
 public:
  template <typename Create, typename... Arguments>
  Descriptor(Create* create, signature::Destroy* destroy, signature::Set* setter, Arguments... arguments)
      : object_(nullptr, destroy), setter_(setter) {
    Object created = nullptr;
    check_status(create(&created, arguments...), "creating a descriptor");
    object_.reset(created);
  }

  Object get() const { return object_.get(); }

  // T is the type that the library takes for the attribute.
  template <typename T>
  void set(Constant attribute, std::type_identity_t<T> value) {
    check_status(setter_(get(), attribute, static_cast<const void*>(&value), sizeof(T)),
                 "setting an attribute");
  }

 private:
  std::unique_ptr<void, signature::Destroy*> object_;
  signature::Set* setter_;
};

// With float32 accumulators.
Descriptor new_operation(bool transpose_a, bool transpose_b, bool tf32, int32_t sms);
void set_mxfp8_scales(Descriptor& operation, const void* a_scales, const void* b_scales);
Descriptor new_preference(uint64_t workspace_bytes);

// The descriptors of d = alpha op(a) op(b) + beta c.
struct Matmul {
  Descriptor operation;
  Descriptor a;
  Descriptor b;
  Descriptor c;
  Descriptor d;

  struct Arguments {
    const void* alpha;
    const void* a;
    const void* b;
    const void* beta;
    const void* c;
    void* d;
  };

  std::optional<Algorithm> choose_algorithm(const Descriptor& preference) const;
  // False, having launched nothing, if the kernel refuses these arguments.
  bool launch(void* stream, const Algorithm& algorithm, const Arguments& arguments, void* workspace,
              uint64_t workspace_bytes) const;
};

}  // namespace turnout::cuda::lt
