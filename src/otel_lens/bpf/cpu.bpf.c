/* Names the cpu probe's event. The ledger records it. */
#include "ledger/cpu_tables.h"

enum cpu_events { EVENT_WAIT = LENS_EVENT(0) };

LENS_EXPORT(enum, cpu_events);
