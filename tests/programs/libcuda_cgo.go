// Calls the driver from goroutines whose stacks keep growing, and so moving.
package main

// int cuInit(unsigned), cuStreamSynchronize(void *), cuGraphLaunch(void *, void *);
import "C"
import "runtime"

func deep(depth int) int {
	var room [512]int
	if depth == 0 {
		runtime.GC()
		return int(1 + C.cuGraphLaunch(nil, nil) + C.cuStreamSynchronize(nil))
	}
	room[depth] = deep(depth - 1)
	return room[depth]
}

func main() {
	C.cuInit(0)
	done, sum := make(chan int), 0
	for i := 0; i < 23; i++ {
		go func(depth int) { done <- deep(depth) }(20 * i)
	}
	for i := 0; i < 23; i++ {
		sum += <-done
	}
	println(sum)
}
