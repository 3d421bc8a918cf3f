/* What differs between the loaders. libbpf takes CO-RE objects built with the package; BCC compiles the
 * same sources on the host, against its kernel headers. The agent creates the maps for both.
 *
 *   LENS_HOOK(name, n)      a raw tracepoint that has n arguments. Where kernels differ, write one for
 *                           each n, shortest first: the longest that the kernel accepts is attached.
 *   LENS_ENTRY, LENS_RETURN a kernel function's entry and return
 *   LENS_CALLED(name)       a program that is attached to nothing: the agent runs it, with Kernel.call
 *   LENS_FUNC               a function that the verifier checks once, however often it is called. It takes
 *                           and returns integers only, as Linux 5.10 demands.
 *   LENS_LOOP(n, m)         a loop's bound. BCC inlines every function, and the verifier counts each turn.
 *   LENS_MAP, MAP           a map, and its use. Maps of one name are one map.
 *   LENS_EXPORT             makes a struct or enum known to Python
 *   LENS_EXPORT_CONSTANT    does the same for a number, which Python reads as an unsigned 64-bit one
 *   KREAD(p, field)         a read of kernel memory
 */
#pragma once

#define LENS_INLINE static inline __attribute__((always_inline, unused))

enum { MAP_HASH = 1, MAP_ARRAY = 2, MAP_PROGRAMS = 3, MAP_PERCPU_ARRAY = 6, MAP_LRU_HASH = 9, MAP_RINGBUF = 27 };
enum { MAP_REPLACE = 0, MAP_IF_NEW = 1 };

#ifdef LENS_BCC

#define LENS_FUNC LENS_INLINE
#define LENS_LOOP(turns, under_bcc) under_bcc
#define LENS_PROGRAM(where, name) LENS_INLINE int lens_program_##name(u64 *ctx)
#define LENS_MAP(name, kind, key, value, entries) struct lens_unused_##name
#define LENS_RING(name, bytes) struct lens_unused_##name
#define MAP(name) ((void *)bpf_pseudo_fd(1, LENS_FD_##name))
#define LENS_EXPORT(tag, name) tag name
#define LENS_EXPORT_CONSTANT(name) struct lens_unused_##name

#else

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef short s16;
typedef int s32;
typedef long long s64;
typedef _Bool bool;
enum { false, true };
#define NULL ((void *)0)

#define SEC(name) __attribute__((section(name), used))
#define LENS_FUNC __attribute__((noinline))
#define LENS_LOOP(turns, under_bcc) turns
#define LENS_PROGRAM(where, name) SEC(where) int name(u64 *ctx)
#define LENS_MAP(name, kind, key_type, value_type, entries) \
	struct {                                            \
		int (*type)[kind];                          \
		int (*max_entries)[entries];                \
		key_type *key;                              \
		value_type *value;                          \
	} name SEC(".maps")
#define LENS_RING(name, bytes)             \
	struct {                           \
		int (*type)[MAP_RINGBUF];  \
		int (*max_entries)[bytes]; \
	} name SEC(".maps")
#define MAP(name) (&name)
#define LENS_EXPORT(tag, name) tag name lens_export_##name
/* The value goes in two halves, because BTF has 64-bit enums only from Linux 6.0. */
#define LENS_EXPORT_CONSTANT(name) \
	enum lens_constant_##name { name##__low = (u32)(name), name##__high = (u32)((u64)(name) >> 32) } lens_export_##name

/* The kernel lends its memory only to programs that name a licence compatible with its own. */
char lens_licence[] SEC("license") = "GPL";

#define HELPER(id, result, name, ...) static result (*const name)(__VA_ARGS__) __attribute__((unused)) = (void *)id
/* Its result is the same throughout a run, so the compiler calls it once in each function. */
#define STEADY_HELPER __attribute__((const)) HELPER
HELPER(1, void *, bpf_map_lookup_elem, void *map, const void *key);
HELPER(2, long, bpf_map_update_elem, void *map, const void *key, const void *value, u64 flags);
HELPER(3, long, bpf_map_delete_elem, void *map, const void *key);
HELPER(8, u32, bpf_get_smp_processor_id, void);
HELPER(12, long, bpf_tail_call, void *context, void *programs, u32 index);
STEADY_HELPER(14, u64, bpf_get_current_pid_tgid, void);
HELPER(15, u64, bpf_get_current_uid_gid, void);
STEADY_HELPER(35, u64, bpf_get_current_task, void);
HELPER(112, long, bpf_probe_read_user, void *to, u32 size, const void *from);
HELPER(113, long, bpf_probe_read_kernel, void *to, u32 size, const void *from);
HELPER(114, long, bpf_probe_read_user_str, void *to, u32 size, const void *from);
HELPER(115, long, bpf_probe_read_kernel_str, void *to, u32 size, const void *from);
HELPER(125, u64, bpf_ktime_get_boot_ns, void);
HELPER(130, long, bpf_ringbuf_output, void *ring, void *data, u64 size, u64 flags);
HELPER(131, void *, bpf_ringbuf_reserve, void *ring, u64 size, u64 flags);
HELPER(132, void, bpf_ringbuf_submit, void *data, u64 flags);
HELPER(133, void, bpf_ringbuf_discard, void *data, u64 flags);
HELPER(134, u64, bpf_ringbuf_query, void *ring, u64 what);
STEADY_HELPER(158, void *, bpf_get_current_task_btf, void);
HELPER(175, u64 *, bpf_task_pt_regs, void *task);

/* The helpers that Linux 5.10 lacks. */
enum bpf_func_id { BPF_FUNC_task_pt_regs = 175 };
#define KERNEL_HAS_HELPER(id) __builtin_preserve_enum_value(*(enum bpf_func_id *)id, 0)

/* Kernel structs are declared between these, with only the fields that we read. */
#define KERNEL_TYPES_BEGIN \
	_Pragma("clang attribute push(__attribute__((preserve_access_index)), apply_to = record)")
#define KERNEL_TYPES_END _Pragma("clang attribute pop")
#define KERNEL_HAS(p, field) __builtin_preserve_field_info((p)->field, 2)

#endif

#define LENS_HOOK(name, arguments) LENS_PROGRAM("raw_tp/" #name, name##__##arguments)
#define LENS_CALLED(name) LENS_PROGRAM("raw_tp/called", name)
#define LENS_ENTRY(function) LENS_PROGRAM("kprobe/" #function, function##__entry)
#define LENS_RETURN(function) LENS_PROGRAM("kretprobe/" #function, function##__return)

/* A function hook's context is the saved registers. */
#if defined(LENS_ARCH_x86_64)
#define FUNCTION_ARG(n) ctx[(n) == 0 ? 14 : (n) == 1 ? 13 : (n) == 2 ? 12 : (n) == 3 ? 11 : (n) == 4 ? 9 : 8]
#define FUNCTION_RESULT ctx[10]
#elif defined(LENS_ARCH_aarch64)
#define FUNCTION_ARG(n) ctx[n]
#define FUNCTION_RESULT ctx[0]
#else
#error "otel-lens builds for x86-64 and arm64 only"
#endif

#define KREAD(p, field)                                                            \
	({                                                                         \
		typeof(((void)0, (p)->field)) read_;                               \
		bpf_probe_read_kernel(&read_, sizeof(read_), (void *)&(p)->field); \
		read_;                                                             \
	})

#define ADD(counter, amount) ((void)__sync_fetch_and_add(&(counter), amount))
#define NO_UNROLL _Pragma("clang loop unroll(disable)")
/* Makes the compiler forget what it knows of a value, so that it keeps the checks that the verifier needs. */
#define OPAQUE(value) __asm__ __volatile__("" : "+r"(value))
/* Makes it read memory afresh. What the verifier knows of a register multiplies the paths that it follows. */
#define FORGET_MEMORY() __asm__ __volatile__("" ::: "memory")
