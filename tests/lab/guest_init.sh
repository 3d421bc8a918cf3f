# A guest's first process, under BusyBox: guest_init.sh KERNEL_FOLDER v1|v2 COMMAND...
# It stands in for virtme-ng's, which spends most of a minute on udev and the like under emulation.
# Without udev, nothing reads a new block device behind a test's back.
set -eu
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
kernel=$1 cgroups=$2
shift 2

# virtme-ng's root is read-only and asks the host again for every read: swap in a cached, writable one.
/bin/busybox mount -t proc proc /proc # by path: BusyBox finds its other tools through /proc
mount -t tmpfs tmpfs /run
cd /run
mkdir host upper work root
insmod "$kernel"/lib/modules/*/kernel/fs/overlayfs/overlay.ko*
mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose host host
mount -t overlay -o lowerdir=host,upperdir=upper,workdir=work overlay root
mkdir -p root/usr/lib/modules root/var/virtme
mount -o bind "host$kernel/lib/modules" root/usr/lib/modules
cd root
mount -t proc proc proc
pivot_root . var/virtme
umount -l /var/virtme

mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mkdir /dev/pts /dev/shm
mount -t devpts devpts /dev/pts
for folder in /dev/shm /run /var/tmp; do mount -t tmpfs tmpfs $folder; done
mount -t debugfs debugfs /sys/kernel/debug
mount -t securityfs securityfs /sys/kernel/security
mount -t tracefs tracefs /sys/kernel/tracing
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr

if [ "$cgroups" = v2 ]; then
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
else
    mount -t tmpfs tmpfs /sys/fs/cgroup
    for controllers in cpu,cpuacct cpuset blkio memory devices freezer pids; do
        mkdir /sys/fs/cgroup/$controllers
        mount -t cgroup -o $controllers cgroup /sys/fs/cgroup/$controllers
    done
fi

hostname localhost
ip link set lo up
/sbin/modprobe loop

port() {
    until named=$(grep -lsx "virtme.$1" /sys/class/virtio-ports/*/name); do sleep 0.1; done
    echo "/dev/$(basename "${named%/name}")"
}

# Through pipes, because a port cannot be opened again as /dev/stdout.
mkfifo /run/stdout /run/stderr
cat /run/stdout >"$(port stdout)" &
relays=$!
cat /run/stderr >"$(port stderr)" &
relays="$relays $!"
status=0
"$@" </dev/null >/run/stdout 2>/run/stderr || status=$?

# What the command left running may hold the pipes open for ever.
(sleep 10 && kill $relays) &
wait $relays || true
echo $status >"$(port ret)"
poweroff -nf
