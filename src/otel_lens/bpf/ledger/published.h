/* What our publisher keeps straight after each thread's OpenTelemetry record, and the ledger reads at each switch.
 * Both include this file. */
#pragma once
#include <stdint.h>

#define PUBLISHED_MAGIC 0x32534e4cu /* "LNS2"; another layout takes another */
#define NEAREST_SPANS 16

/* An account is the number under which the kernel sums one span's waits. Its high bits are random, and choose the
 * kernel's entry. A span that ends quickly passes them on to a later one, whose low bits are one more. So quick
 * spans reuse a few entries, and the agent has none to remove. */
#define ACCOUNT_USE_BITS 16

struct published_head {
	uint32_t magic;
	uint16_t count;       /* of accounts */
	uint16_t makes_spans; /* whether this process has started one */
	uint64_t variable;    /* the address of the thread-local variable that points to the record */
};

struct published_spans {
	struct published_head head;
	/* The open spans that the thread works for, innermost first. The last place, if it is used, stands for that
	 * span and all above it. */
	uint64_t accounts[NEAREST_SPANS + 1];
};
#define PUBLISHED_OFFSET 32 /* from the start of the record */
