/* The thread-local half of the test publisher. Compiler flags choose its TLS model. */

/* Neighbours, so that the variable is at neither end of its block and the block needs padding. */
__thread _Alignas(64) char publisher_before[21] = {1};
__thread void *otel_thread_ctx_v1;
#ifdef TOO_BIG_FOR_STATIC_TLS
__thread char publisher_ballast[65536 + 3];
#else
__thread char publisher_ballast[3];
#endif

void **publisher_variable(void)
{
	return &otel_thread_ctx_v1;
}
