/* What the demo calls to make a context, as a real program must. The stand-in driver needs none. */
__attribute__((weak)) int cuDeviceGet(void)
{
	return 0;
}
__attribute__((weak)) int cuDevicePrimaryCtxRetain(void)
{
	return 0;
}
__attribute__((weak)) int cuCtxSetCurrent(void)
{
	return 0;
}
