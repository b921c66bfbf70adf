// Appended to a user's source. Naming `describe<...>` for a kernel makes the compiler spell each of its parameters as
// integers in a mangled name, with typedefs and template arguments resolved. cuda_signature.py reads them back.

struct __half;
struct __half2;
struct __nv_bfloat16;
struct __nv_bfloat162;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;

namespace ninjaless {

enum Family { opaque, boolean, signed_integer, unsigned_integer, character, floating, bfloat, e4m3, e5m2 };

template <class T, bool = __is_enum(T)> struct element { static constexpr int family = opaque, lanes = 1; };
template <class T> struct element<T, true> : element<__underlying_type(T)> {};

#define NINJALESS_ELEMENT(T, FAMILY, LANES) \
    template <> struct element<T> { static constexpr int family = FAMILY, lanes = LANES; };
#define NINJALESS_VECTORS(T, NAME, FAMILY)                                \
    NINJALESS_ELEMENT(T, FAMILY, 1) NINJALESS_ELEMENT(NAME##2, FAMILY, 2) \
    NINJALESS_ELEMENT(NAME##3, FAMILY, 3) NINJALESS_ELEMENT(NAME##4, FAMILY, 4)

NINJALESS_VECTORS(signed char, char, signed_integer)
NINJALESS_VECTORS(short, short, signed_integer)
NINJALESS_VECTORS(int, int, signed_integer)
NINJALESS_VECTORS(long long, longlong, signed_integer)
NINJALESS_VECTORS(unsigned char, uchar, unsigned_integer)
NINJALESS_VECTORS(unsigned short, ushort, unsigned_integer)
NINJALESS_VECTORS(unsigned, uint, unsigned_integer)
NINJALESS_VECTORS(unsigned long long, ulonglong, unsigned_integer)
NINJALESS_VECTORS(float, float, floating)
NINJALESS_VECTORS(double, double, floating)
NINJALESS_ELEMENT(long, signed_integer, 1)
NINJALESS_ELEMENT(unsigned long, unsigned_integer, 1)
NINJALESS_ELEMENT(dim3, unsigned_integer, 3)
NINJALESS_ELEMENT(bool, boolean, 1)
NINJALESS_ELEMENT(char, character, 1)
NINJALESS_ELEMENT(__half, floating, 1)
NINJALESS_ELEMENT(__half2, floating, 2)
NINJALESS_ELEMENT(__nv_bfloat16, bfloat, 1)
NINJALESS_ELEMENT(__nv_bfloat162, bfloat, 2)
NINJALESS_ELEMENT(__nv_fp8_e4m3, e4m3, 1)
NINJALESS_ELEMENT(__nv_fp8_e5m2, e5m2, 1)

template <int... Values> struct facts {};
template <class... Facts> struct list {};

enum Passing { by_value, by_pointer, by_const_pointer };

// void, and types that are only declared, count as single bytes.
template <class T, int Way, class = void> struct spelled { using type = facts<Way, opaque, 1, 1, 1>; };
template <class T, int Way> struct spelled<T, Way, decltype(void(sizeof(T)))> {
    using type = facts<Way, element<T>::family, element<T>::lanes, sizeof(T), alignof(T)>;
};

template <class T> struct parameter : spelled<T, by_value> {};
template <class T> struct parameter<T*> : spelled<T, by_pointer> {};
template <class T> struct parameter<const T*> : spelled<T, by_const_pointer> {};
template <class T> struct parameter<volatile T*> : spelled<T, by_pointer> {};
template <class T> struct parameter<const volatile T*> : spelled<T, by_const_pointer> {};

template <class... Parameters> list<typename parameter<Parameters>::type...> parameters_of(void (*)(Parameters...));

template <class List> struct joined;
template <int... Done> struct joined<list<facts<Done...>>> { using type = facts<Done...>; };
template <int... Done, int... Next, class... Rest>
struct joined<list<facts<Done...>, facts<Next...>, Rest...>> : joined<list<facts<Done..., Next...>, Rest...>> {};
template <> struct joined<list<>> { using type = facts<>; };

template <class Facts> __global__ void describe() {}

}  // namespace ninjaless
