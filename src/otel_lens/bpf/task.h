/* The kernel's tasks and cgroups, as far as we read them. */
#pragma once
#include "loader.h"

#ifdef LENS_BCC
#include <linux/cgroup-defs.h>
#include <linux/fs.h>
#include <linux/kernfs.h>
#include <linux/mm_types.h>
#include <linux/pid_namespace.h>
#include <linux/sched/signal.h>
#define KERNEL_SIZE(type) sizeof(type)
#else
#define PF_EXITING 0x4
#define PF_KTHREAD 0x200000
#define KERNEL_SIZE(type) __builtin_preserve_type_info(*(type *)0, 1)

KERNEL_TYPES_BEGIN
typedef struct { int counter; } atomic_t;
struct list_head { struct list_head *next; };
struct ns_common { unsigned int inum; };
struct pid_namespace { struct ns_common ns; };
struct upid { int nr; struct pid_namespace *ns; };
struct pid { unsigned int level; struct upid numbers[1]; };
struct qstr { const unsigned char *name; };
struct dentry { struct qstr d_name; };
struct path { struct dentry *dentry; };
struct file { struct path f_path; };
struct mm_struct { unsigned long start_stack; struct file *exe_file; };
struct signal_struct { atomic_t live; };
struct kernfs_node { const char *name; u64 id; };
struct cgroup_root { int hierarchy_id; };
struct cgroup_subsys_state { struct cgroup *cgroup; struct cgroup_subsys_state *parent; };
struct cgroup { struct cgroup_subsys_state self; struct kernfs_node *kn; struct cgroup_root *root; };
struct css_set { struct list_head cgrp_links; };
struct task_struct {
	unsigned int flags;
	int pid, tgid;
	struct mm_struct *mm;
	struct task_struct *group_leader;
	struct pid *thread_pid;
	struct signal_struct *signal;
	struct css_set *cgroups;
	u64 start_boottime;
	char comm[16];
};
KERNEL_TYPES_END
#endif

/* The kernel's cgrp_cset_link, which is in no header that BCC can include. */
struct lens_cgroup_link {
	struct cgroup *cgroup;
	struct css_set *set;
	void *in_cgroup[2], *in_set[2];
};

#define CURRENT ((struct task_struct *)bpf_get_current_task())
