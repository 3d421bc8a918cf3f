/* Time in interrupt handlers, by CPU and vector. It is the host's: no process owns an interrupt.
 *
 * These hooks interrupt code that may hold any lock, so they use one array, in which each CPU has its entry. */
#include "lens.h"

#define CPUS 1024
#define SOFT_VECTORS 10
#define HARD_VECTORS 32 /* the next entry takes those that find no room */
#define TRIES 8

KERNEL_TYPES_BEGIN
struct irqaction {
	const char *name;
};
KERNEL_TYPES_END

struct irq_sums {
	u64 count, ns;
};

struct irq_line {
	struct irq_sums sums;
	u32 number; /* plus 1 */
	char name[28];
};

struct irq_cpu {
	u64 hard_start, soft_start;
	u64 nested_ns; /* of hard interrupts since soft_start */
	struct irq_sums soft[SOFT_VECTORS];
	struct irq_line hard[HARD_VECTORS + 1];
};

LENS_MAP(irq_cpus, MAP_ARRAY, u32, struct irq_cpu, CPUS);

LENS_INLINE struct irq_cpu *this_cpu(void)
{
	u32 number = bpf_get_smp_processor_id();

	return bpf_map_lookup_elem(MAP(irq_cpus), &number);
}

LENS_INLINE struct irq_line *find_line(struct irq_cpu *cpu, u32 number, struct irqaction *action)
{
	for (u32 try = 0; try < TRIES; try++) {
		u64 index = number + try;
		struct irq_line *line;

		OPAQUE(index);
		line = &cpu->hard[index % HARD_VECTORS];
		if (!line->number) {
			bpf_probe_read_kernel_str(line->name, sizeof(line->name), KREAD(action, name));
			line->number = number + 1;
		}
		if (line->number == number + 1)
			return line;
	}
	return &cpu->hard[HARD_VECTORS];
}

LENS_HOOK(irq_handler_exit, int irq, struct irqaction *action, int result)
{
	struct irq_cpu *cpu = this_cpu();
	struct irq_line *line;
	u64 ns;

	if (!cpu || !cpu->hard_start)
		return 0;
	ns = bpf_ktime_get_boot_ns() - cpu->hard_start;
	cpu->hard_start = 0;
	cpu->nested_ns += ns;
	line = find_line(cpu, args->irq, args->action);
	line->sums.ns += ns;
	line->sums.count++;
	return 0;
}

LENS_HOOK(irq_handler_entry, int irq, struct irqaction *action)
{
	struct irq_cpu *cpu = this_cpu();

	if (cpu)
		cpu->hard_start = bpf_ktime_get_boot_ns();
	return 0;
}

LENS_HOOK(softirq_exit, u64 vector)
{
	struct irq_cpu *cpu = this_cpu();
	u64 vector = args->vector;
	s64 ns;

	if (!cpu || !cpu->soft_start || vector >= SOFT_VECTORS)
		return 0;
	ns = bpf_ktime_get_boot_ns() - cpu->soft_start - cpu->nested_ns;
	cpu->soft_start = 0;
	cpu->soft[vector].ns += ns > 0 ? ns : 0;
	cpu->soft[vector].count++;
	return 0;
}

LENS_HOOK(softirq_entry, u64 vector)
{
	struct irq_cpu *cpu = this_cpu();

	if (cpu) {
		cpu->nested_ns = 0;
		cpu->soft_start = bpf_ktime_get_boot_ns();
	}
	return 0;
}
