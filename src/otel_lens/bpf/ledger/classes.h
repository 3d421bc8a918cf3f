/* Classes a wait by what the current thread has blocked in: its system call, and that call's descriptor. */
#pragma once
#include "ledger/record.h"
#include "syscall.h"

#define PF_MEMALLOC 0x800
enum {
	S_IFMT = 0170000,
	S_IFIFO = 0010000,
	S_IFDIR = 0040000,
	S_IFBLK = 0060000,
	S_IFREG = 0100000,
	S_IFSOCK = 0140000
};
enum { AF_UNIX = 1, AF_INET = 2, AF_INET6 = 10 };
#define POLLED_FILES 4
/* A call that arm64 lacks gets a number that no call has. */
#define X86_ONLY(number) SYSCALL(number, 0x10000 + number)

KERNEL_TYPES_BEGIN
struct task_struct___bits {
	unsigned in_iowait : 1, in_memstall : 1;
};
struct super_block___waited {
	char s_id[32];
};
struct inode___waited {
	unsigned short i_mode;
	struct super_block___waited *i_sb;
};
struct file___waited {
	struct inode___waited *f_inode;
	void *private_data;
};
struct in6_addr___waited {
	u8 unused;
};
struct sock_common___waited {
	u32 skc_daddr;
	u16 skc_dport, skc_family;
	struct in6_addr___waited skc_v6_daddr;
};
struct socket___waited {
	void *sk;
};
KERNEL_TYPES_END

enum { FIELD_OFFSET = 0, FIELD_BYTES = 1, FIELD_LEFT_SHIFT = 4, FIELD_RIGHT_SHIFT = 5 };
#define FIELD(p, field, what) __builtin_preserve_field_info((p)->field, what)
#define KREAD_BIT(p, field)                                                                                       \
	({                                                                                                        \
		u64 word_ = 0;                                                                                    \
		if (KERNEL_HAS(p, field)) {                                                                       \
			bpf_probe_read_kernel(&word_, FIELD(p, field, FIELD_BYTES),                               \
			                      (void *)(p) + FIELD(p, field, FIELD_OFFSET));                       \
			word_ = word_ << FIELD(p, field, FIELD_LEFT_SHIFT) >> FIELD(p, field, FIELD_RIGHT_SHIFT); \
		}                                                                                                 \
		word_;                                                                                            \
	})

#define BLAME(cause, text) __builtin_memcpy((cause)->culprit, (char[16]){text}, 16)

LENS_INLINE void blame_peer(struct ledger_cause *cause, struct socket___waited *socket)
{
	struct sock_common___waited *sock = KREAD(socket, sk);
	u16 family = KREAD(sock, skc_family);

	if (family == AF_UNIX)
		BLAME(cause, "a Unix socket");
	if (family != AF_INET && family != AF_INET6)
		return;
	cause->port = __builtin_bswap16(KREAD(sock, skc_dport));
	if (!cause->port)
		return;
	if (family == AF_INET) {
		cause->culprit[1] = (u64)KREAD(sock, skc_daddr) << 32 | 0xffff0000; /* ::ffff:a.b.c.d */
	} else if (KERNEL_HAS(sock, skc_v6_daddr)) {
		bpf_probe_read_kernel(cause->culprit, 16, &sock->skc_v6_daddr);
	}
}

/* Classes the current thread's wait as one for this descriptor, and notes the culprit. */
LENS_FUNC int class_of_file(u32 fd)
{
	struct ledger_thread *thread = current_thread();
	struct file *file = lens_open_file(fd);
	struct file___waited *opened = (void *)file;
	struct inode___waited *inode = KREAD(opened, f_inode);
	u32 type = KREAD(inode, i_mode) & S_IFMT;
	struct ledger_cause *cause;

	if (!thread)
		return PART_OTHER;
	cause = &thread->wait.cause;
	*cause = (struct ledger_cause){};
	if (type == S_IFSOCK) {
		blame_peer(cause, KREAD(opened, private_data));
		return PART_NETWORK;
	}
	if (type == S_IFREG || type == S_IFDIR) {
		struct super_block___waited *filesystem = KREAD(inode, i_sb);

		bpf_probe_read_kernel_str(cause->culprit, sizeof(cause->culprit), &filesystem->s_id);
		return PART_DISK;
	}
	if (type == S_IFIFO) {
		BLAME(cause, "a pipe");
	} else {
		struct dentry *dentry = KREAD(file, f_path.dentry);

		bpf_probe_read_kernel_str(cause->culprit, sizeof(cause->culprit), KREAD(dentry, d_name.name));
	}
	return type == S_IFBLK ? PART_DISK : PART_OTHER;
}

LENS_INLINE int class_of_poll(u64 files, u32 count)
{
	int part = PART_SLEEP;

	NO_UNROLL
	for (u32 i = 0; i < POLLED_FILES && i < count && part != PART_NETWORK; i++)
		part = class_of_file(lens_user_word(files + 8 * i)); /* a pollfd begins with its descriptor */
	return part;
}

/* Like lens_syscall_number(), but with a plain load where the kernel allows one. */
LENS_INLINE s32 current_syscall(void)
{
#ifdef LENS_ARCH_x86_64
	if (KERNEL_HAS_HELPER(BPF_FUNC_task_pt_regs))
		return ((volatile u64 *)bpf_task_pt_regs(bpf_get_current_task_btf()))[SYSCALL_NUMBER_WORD];
#endif
	return lens_syscall_number(lens_user_registers());
}

LENS_INLINE int class_of_wait(struct ledger_cause *cause, u32 state)
{
	struct task_struct___bits *bits = (void *)CURRENT;
	u64 *registers = lens_user_registers();
	s32 call = current_syscall();
	u32 descriptors;
	int part = PART_OTHER;

	if (state & TASK_STOPPED_OR_TRACED) {
		BLAME(cause, "a stop signal");
		return PART_OTHER;
	}
	if (state & TASK_UNINTERRUPTIBLE && (CURRENT_FIELD(flags) & PF_MEMALLOC || KREAD_BIT(bits, in_memstall))) {
		BLAME(cause, "reclaim");
		return PART_MEMORY;
	}
	if (call < 0) {
		BLAME(cause, "page faults");
		return KREAD_BIT(bits, in_iowait) ? PART_DISK : PART_MEMORY;
	}
	switch (call) {
	case SYSCALL(202, 98):  /* futex */
	case 449:               /* futex_waitv */
	case 455:               /* futex_wait */
	case SYSCALL(65, 193):  /* semop */
	case SYSCALL(220, 192): /* semtimedop */
		return PART_LOCK;
	case SYSCALL(72, 25): /* fcntl */
	case SYSCALL(73, 32): /* flock */
		BLAME(cause, "a file lock");
		return PART_LOCK;
	case SYSCALL(35, 101):  /* nanosleep */
	case SYSCALL(230, 115): /* clock_nanosleep */
	case SYSCALL(128, 137): /* rt_sigtimedwait */
	case SYSCALL(130, 133): /* rt_sigsuspend */
	case X86_ONLY(34):      /* pause */
		return PART_SLEEP;
	case X86_ONLY(7):      /* poll */
	case SYSCALL(271, 73): /* ppoll */
		return class_of_poll(lens_syscall_arg(registers, 0), lens_syscall_arg(registers, 1));
	case X86_ONLY(23):     /* select, whose first argument is one past its highest descriptor */
	case SYSCALL(270, 72): /* pselect6 */
		descriptors = lens_syscall_arg(registers, 0);
		return descriptors ? class_of_file(descriptors - 1) : PART_SLEEP;
	case X86_ONLY(232):    /* epoll_wait */
	case SYSCALL(281, 22): /* epoll_pwait */
	case 441:              /* epoll_pwait2 */
		return PART_NETWORK;
	case SYSCALL(61, 260): /* wait4 */
	case SYSCALL(247, 95): /* waitid */
	case SYSCALL(56, 220): /* clone, as vfork */
	case X86_ONLY(58):     /* vfork */
	case 435:              /* clone3 */
		BLAME(cause, "a child process");
		return PART_OTHER;
	case SYSCALL(9, 222):   /* mmap */
	case SYSCALL(10, 226):  /* mprotect */
	case SYSCALL(11, 215):  /* munmap */
	case SYSCALL(12, 214):  /* brk */
	case SYSCALL(25, 216):  /* mremap */
	case SYSCALL(28, 233):  /* madvise */
	case SYSCALL(149, 228): /* mlock */
		part = PART_MEMORY;
		break;
	case SYSCALL(208, 4):   /* io_getevents */
	case SYSCALL(333, 292): /* io_pgetevents */
	case SYSCALL(26, 227):  /* msync */
	case SYSCALL(162, 81):  /* sync */
		return PART_DISK;
	case X86_ONLY(2):                  /* open */
	case X86_ONLY(4):                  /* stat */
	case X86_ONLY(6):                  /* lstat */
	case X86_ONLY(82)... X86_ONLY(89): /* rename to readlink */
	case SYSCALL(257, 56):             /* openat */
	case SYSCALL(258, 34):             /* mkdirat */
	case SYSCALL(262, 79):             /* newfstatat */
	case SYSCALL(263, 35):             /* unlinkat */
	case SYSCALL(264, 38):             /* renameat */
	case SYSCALL(316, 276):            /* renameat2 */
	case SYSCALL(332, 291):            /* statx */
	case 437:                          /* openat2 */
		return PART_DISK;
	case SYSCALL(0, 63)... SYSCALL(1, 64):       /* read, write */
	case SYSCALL(17, 65)... SYSCALL(20, 68):     /* pread64, pwrite64, readv, writev */
	case SYSCALL(295, 69)... SYSCALL(296, 70):   /* preadv, pwritev */
	case SYSCALL(326, 285)... SYSCALL(328, 287): /* copy_file_range, preadv2, pwritev2 */
	case SYSCALL(42, 202)... SYSCALL(43, 203):   /* connect, accept */
	case SYSCALL(44, 206)... SYSCALL(45, 207):   /* sendto, recvfrom */
	case SYSCALL(46, 211)... SYSCALL(47, 212):   /* sendmsg, recvmsg */
	case SYSCALL(74, 82)... SYSCALL(75, 83):     /* fsync, fdatasync */
	case SYSCALL(288, 242):                      /* accept4 */
	case SYSCALL(299, 243):                      /* recvmmsg */
	case SYSCALL(307, 269):                      /* sendmmsg */
	case SYSCALL(40, 71):                        /* sendfile */
	case SYSCALL(275, 76):                       /* splice */
	case SYSCALL(16, 29):                        /* ioctl */
	case SYSCALL(77, 46):                        /* ftruncate */
	case SYSCALL(217, 61):                       /* getdents64 */
	case SYSCALL(277, 84):                       /* sync_file_range */
	case SYSCALL(285, 47):                       /* fallocate */
	case SYSCALL(306, 267):                      /* syncfs */
		part = class_of_file(lens_syscall_arg(registers, 0));
	}
	return KREAD_BIT(bits, in_iowait) ? PART_DISK : part;
}
