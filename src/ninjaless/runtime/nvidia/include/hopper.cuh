// Hopper's asynchronous machinery: TMA, barriers, warpgroup products and clusters. It follows halves.cuh and memory.cuh.

struct alignas(64) TensorMap {
  unsigned char opaque[128];
};

struct Barrier {
  unsigned long long state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");  // TMA must see this
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  __device__ void wait(unsigned phase) {
    asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }"
                 ::"r"(shared_address(this)), "r"(phase) : "memory");
  }
  // Arrives when the box at this corner has landed. Its rows are 128 bytes, whose 16-byte parts are swizzled.
  __device__ void copy(void* to, int bytes, const TensorMap& from, int row, int column) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(shared_address(to)), "l"(&from), "r"(column), "r"(row), "r"(shared_address(this)) : "memory");
  }
};

template <int kCount>
__device__ void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount)); }
template <int kCount>
__device__ void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount)); }

template <int kThreads>
__device__ void sync_first_threads() { asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory"); }

// Threads that have exited are not waited for.
__device__ void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// From the same place in the shared memory of another block of the cluster.
__device__ float4 load_from_block(int rank, const float* own) {
  float4 v;
  asm volatile("{ .reg .b32 a; mapa.shared::cluster.u32 a, %4, %5; ld.shared::cluster.v4.f32 {%0,%1,%2,%3}, [a]; }"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "r"(shared_address(own)), "r"(rank));
  return v;
}

__device__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kStillRunning>
__device__ void wait_for_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory"); }

// An instruction spells out each of its sums, of which a thread has 32 for each 64 columns.
#define SUMS_1 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
               "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define SUMS_2 SUMS_1 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
               "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define SUMS_3 SUMS_2 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79," \
               "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define SUMS_4 SUMS_3 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111," \
               "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define EIGHT(c, i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3]), "+f"(c[i + 4]), "+f"(c[i + 5]), "+f"(c[i + 6]), "+f"(c[i + 7])
#define TILE(n) EIGHT(c[n], 0), EIGHT(c[n], 8), EIGHT(c[n], 16), EIGHT(c[n], 24)
#define WGMMA_AS(type, columns, operands, ...)                                                                 \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type " " operands ", 1, 1, 1, 0;" \
               : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor))
#define WGMMA(columns, ...)                                                       \
  if constexpr (64 * kTiles == columns) {                                         \
    if constexpr (T::kBias == Half::kBias) WGMMA_AS("f16", columns, __VA_ARGS__); \
    else WGMMA_AS("bf16", columns, __VA_ARGS__);                                  \
  }

// c[64, n] += a[64, 16] b[n, 16]', by a warpgroup. The corner of b is `offset` bytes into a box that TMA copied.
// One wide instruction is quicker than several narrow ones once the card is at its power limit.
template <class T, int kTiles>
__device__ void start_product(float (&c)[kTiles][32], const Pair (&a)[4], const void* box, int offset) {
  constexpr unsigned kSwizzled = 1u << 30, kEightRowsOn = 1024 / 16;
  unsigned long long descriptor;  // joined here, or the compiler would add offsets in 64 bits
  asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"((shared_address(box) / 16 & 0x3fff) + offset / 16), "n"(kSwizzled | kEightRowsOn));
  WGMMA(64, "{" SUMS_1 "}, {%32,%33,%34,%35}, %36", TILE(0))
  WGMMA(128, "{" SUMS_2 "}, {%64,%65,%66,%67}, %68", TILE(0), TILE(1))
  WGMMA(192, "{" SUMS_3 "}, {%96,%97,%98,%99}, %100", TILE(0), TILE(1), TILE(2))
  WGMMA(256, "{" SUMS_4 "}, {%128,%129,%130,%131}, %132", TILE(0), TILE(1), TILE(2), TILE(3))
}
