/* Follows processes for all probes: who inherits being watched, when an owner ends, and who maps the
 * files that a probe is waiting for. */
#define LENS_PROBE 0
#include "jobs.h"
#include "owner.h"
#include "syscall.h"

LENS_EXPORT(enum, lens_level);
LENS_EXPORT(enum, lens_scope);
LENS_EXPORT(enum, lens_role);
LENS_EXPORT(enum, lens_drop);
LENS_EXPORT(enum, lens_notice);
LENS_EXPORT(struct, lens_arrival);
LENS_EXPORT(struct, lens_departure);
LENS_EXPORT(struct, lens_mapping);
LENS_EXPORT(struct, lens_command_line);

/* Ends a process's owner. Its next event, if it has one, introduces it afresh. */
LENS_INLINE void retire(struct lens_state *lens, u32 pid, struct lens_process *process)
{
	struct lens_departure departure = {NOTICE_DEPARTURE, pid, process->owner};

	process->owner = 0;
	process->outside = false;
	__builtin_memset(process->variables, 0, sizeof(process->variables));
	if (departure.owner && bpf_ringbuf_output(MAP(notices), &departure, sizeof(departure), lens_ring_flags()))
		lens_drop(lens, DROP_RING_FULL);
}

LENS_INLINE void forget(struct lens_state *lens, u32 pid, struct lens_process *process)
{
	retire(lens, pid, process);
	bpf_map_delete_elem(MAP(processes), &pid);
	bpf_map_delete_elem(MAP(publishers), &pid);
}

LENS_INLINE void forget_thread(struct lens_state *lens)
{
	u64 task = bpf_get_current_task();

	if (lens->publishing)
		bpf_map_delete_elem(MAP(announced_threads), &task);
	if (lens->enclosing) {
		u32 tid = lens_tid(lens);

		bpf_map_delete_elem(MAP(enclosures), &tid);
	}
}

LENS_HOOK(sched_process_free, 1)
{
	u64 task = ctx[0];
	u32 *found = bpf_map_lookup_elem(MAP(leaving), &task), pid;
	struct lens_state *lens = lens_state();
	struct lens_process *process;

	if (!found || !lens)
		return 0;
	pid = *found;
	bpf_map_delete_elem(MAP(leaving), &task);
	process = bpf_map_lookup_elem(MAP(processes), &pid);
	if (process && process->last_task == task) /* else the pid is already another's */
		forget(lens, pid, process);
	return 0;
}

LENS_HOOK(sched_process_exit, 1)
{
	struct lens_state *lens = lens_state();
	struct lens_process *process;
	u32 pid;

	if (!lens)
		return 0;
	forget_thread(lens);
	pid = lens_pid(lens);
	process = bpf_map_lookup_elem(MAP(processes), &pid);
	if (process)
		lens_note_exit(pid, process);
	return 0;
}

LENS_HOOK(sched_process_fork, 2)
{
	struct task_struct *task = (void *)ctx[1];
	struct lens_state *lens = lens_state();
	struct lens_process *process, child = {};
	struct lens_publisher *publisher;
	u32 parent_pid, pid;

	if (!lens || KREAD(task, group_leader) != task)
		return 0;
	pid = lens_pid_of(lens, task);
	process = bpf_map_lookup_elem(MAP(processes), &pid);
	if (process) /* the pid is reused */
		forget(lens, pid, process);

	parent_pid = lens_pid(lens);
	publisher = bpf_map_lookup_elem(MAP(publishers), &parent_pid);
	if (publisher)
		LENS_KEEP(lens, publishers, &pid, publisher);
	process = bpf_map_lookup_elem(MAP(processes), &parent_pid);
	if (!process || (process->role == ROLE_NONE && !publisher))
		return 0;
	child.role = process->role == ROLE_LAUNCHER ? ROLE_LAUNCHED : process->role;
	if (bpf_map_update_elem(MAP(processes), &pid, &child, MAP_REPLACE))
		lens_drop(lens, DROP_PROCESSES_FULL);
	return 0;
}

LENS_HOOK(sched_process_exec, 3)
{
	struct lens_state *lens = lens_state();
	struct lens_process *process;
	u32 pid;

	if (!lens)
		return 0;
	forget_thread(lens);
	pid = lens_pid(lens);
	process = bpf_map_lookup_elem(MAP(processes), &pid);
	if (!process)
		return 0;
	retire(lens, pid, process);
	bpf_map_delete_elem(MAP(publishers), &pid);
	if (process->role == ROLE_LAUNCHED)
		process->role = ROLE_WATCHED;
	return 0;
}

LENS_HOOK(cgroup_attach_task, 4)
{
	struct lens_state *lens = lens_state();
	struct lens_process *process;
	u32 pid;

	if (!lens)
		return 0;
	pid = lens_pid_of(lens, (void *)ctx[2]);
	process = bpf_map_lookup_elem(MAP(processes), &pid);
	if (process)
		retire(lens, pid, process);
	return 0;
}

/* Fires in every mmap() that leaves the address to the kernel, as a loader's first of a library does. */
LENS_HOOK(vm_unmapped_area, 2)
{
	u64 *registers = lens_user_registers(), wanted = 0;
	struct lens_mapping mapping = {.notice = NOTICE_MAPPING};
	struct lens_state *lens = lens_state();
	struct lens_origin origin;
	struct dentry *dentry;
	struct file *file;

	if (!lens || lens_syscall_number(registers) != SYSCALL(9, 222))
		return 0;
	file = lens_open_file(lens_syscall_arg(registers, 4));
	if (!file)
		return 0;
	dentry = KREAD(file, f_path.dentry);
	bpf_probe_read_kernel(&mapping.file, sizeof(mapping.file), KREAD(dentry, d_name.name));
	for (int i = 0; i < LENS_FILES; i++)
		wanted |= lens_equal(mapping.file, lens->files[i]);
	if (!wanted || !mapping.file)
		return 0;
	mapping.pid = lens_pid(lens);
	if (mapping.pid & PID_INVISIBLE || !lens_owner(lens, mapping.pid, &origin))
		return 0;
	if (bpf_ringbuf_output(MAP(notices), &mapping, sizeof(mapping), RING_AND_WAKE))
		lens_drop(lens, DROP_RING_FULL);
	return 0;
}
