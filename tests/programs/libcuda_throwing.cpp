// Throws across frames that have just called the driver, and calls it while unwinding.
#include <cstdio>
#include <stdexcept>

extern "C" int cuInit(unsigned), cuStreamSynchronize(void *), cuGraphLaunch(void *, void *);

struct Waits {
	~Waits()
	{
		cuStreamSynchronize(nullptr);
	}
};

[[gnu::noinline]] static void step()
{
	Waits waits;
	if (cuGraphLaunch(nullptr, nullptr) == 0)
		throw std::runtime_error("launched");
}

int main()
{
	int caught = 0;

	cuInit(0);
	for (int i = 0; i < 23; i++)
		try {
			step();
		} catch (const std::runtime_error &) {
			caught++;
		}
	std::printf("%d\n", caught);
}
