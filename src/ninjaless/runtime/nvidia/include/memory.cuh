// Moving data. Loads are volatile, to stay where they are written: well ahead of their use.

// A kernel that is launched early may touch no memory before it has waited. Nor may it use ld.global.nc, which the
// assembler is free to move above the wait. Before Hopper, kernels run strictly in turn.
#if __CUDA_ARCH__ >= 900
__device__ void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
__device__ void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Into L2, which is coherent, so this alone is safe before the wait. Both arguments are multiples of 16.
__device__ void prefetch(const void* address, unsigned bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}
#else
__device__ void let_next_kernel_start() {}
__device__ void wait_for_previous_kernel() {}
__device__ void prefetch(const void*, unsigned) {}
#endif

__device__ unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// So that the compiler neither works it out again nor moves its making past this point.
__device__ void keep_in_register(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ void keep_in_register(unsigned& value) { asm volatile("" : "+r"(value)::"memory"); }
template <class T, int kCount>
__device__ void keep_in_register(T (&values)[kCount]) {
#pragma unroll
  for (T& value : values) keep_in_register(value);
}

// 16 bytes that are read once, and should not push others out of the cache.
__device__ uint4 stream(const void* address) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(address));
  return v;
}

// 32 bytes, with no branch.
__device__ void load_if(bool wanted, uint4 (&into)[2], const void* address) {
#pragma unroll
  for (int i = 0; i < 2; ++i)
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.u32 {%0,%1,%2,%3}, [%4]; }"
                 : "+r"(into[i].x), "+r"(into[i].y), "+r"(into[i].z), "+r"(into[i].w)
                 : "l"((const uint4*)address + i), "r"(int(wanted)));
}

// 16 bytes to shared memory, in the background. Turing can only copy at once.
#if __CUDA_ARCH__ >= 800
__device__ void start_copy(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}
__device__ void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
__device__ void end_group_of_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kGroups>
__device__ void finish_copies_but() { asm volatile("cp.async.wait_group %0;" ::"n"(kGroups) : "memory"); }
#else
__device__ void start_copy(void* to, const void* from) { *static_cast<uint4*>(to) = *static_cast<const uint4*>(from); }
__device__ void finish_copies() {}
__device__ void end_group_of_copies() {}
template <int kGroups>
__device__ void finish_copies_but() {}
#endif

// Four 8 x 8 matrices of 16-bit numbers, as the tensor cores take them. Each lane gives the address of one row.
template <bool kTransposed = false>
__device__ void load_matrices(unsigned (&m)[4], const void* row) {
#define LOAD(how)                                                                \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)) : "memory")
  if constexpr (kTransposed) LOAD(".trans");
  else LOAD("");
#undef LOAD
}
