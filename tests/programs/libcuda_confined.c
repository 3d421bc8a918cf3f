/* Calls the driver under a seccomp filter that kills for any system call but the few that it needs. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

int cuInit(unsigned), cuStreamSynchronize(void *), cuGraphLaunch(void *, void *);

#define ALLOW(name) BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_##name, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)

int main(void)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_ABS, 0),
		ALLOW(write),
		ALLOW(clock_gettime),
		ALLOW(exit_group),
		BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS),
	};
	struct sock_fprog filter = {sizeof(rules) / sizeof(*rules), rules};
	char text[16];
	int fine = 0;

	if (cuInit(0) || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter))
		return 1;
	for (int i = 0; i < 23; i++)
		fine += !cuGraphLaunch(NULL, NULL) && !cuStreamSynchronize(NULL);
	_exit(write(1, text, sprintf(text, "%d\n", fine)) < 0);
}
