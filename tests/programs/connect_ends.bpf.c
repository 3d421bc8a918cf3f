/* Counts one network namespace's sockets that left SYN_SENT with no hook run. */
#include "../../src/otel_lens/bpf/loader.h"

#define TCP_SYN_SENT 2

KERNEL_TYPES_BEGIN
struct ns_common {
	u32 inum;
};
struct net {
	struct ns_common ns;
};
typedef struct {
	struct net *net;
} possible_net_t;
struct sock_common {
	possible_net_t skc_net;
};
KERNEL_TYPES_END

LENS_MAP(counts, MAP_HASH, u32, u64, 1);         /* by the namespace's inode */
LENS_MAP(connecting, MAP_HASH, u64, u64, 32768); /* by socket */

LENS_HOOK(inet_sock_set_state, struct sock *socket, int old_state, int new_state)
{
	u64 socket = (u64)args->socket;
	int from = args->old_state, to = args->new_state;
	struct net *net = KREAD((struct sock_common *)socket, skc_net.net);
	u32 inode = KREAD(net, ns.inum);
	u64 *count = bpf_map_lookup_elem(MAP(counts), &inode);

	if (!count)
		return 0;
	if (!bpf_map_delete_elem(MAP(connecting), &socket) && from != TCP_SYN_SENT)
		ADD(*count, 1);
	if (to == TCP_SYN_SENT)
		bpf_map_update_elem(MAP(connecting), &socket, &socket, MAP_REPLACE);
	return 0;
}
