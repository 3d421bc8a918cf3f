"""A multiprocessing pool that multiplies matrices: cpu_pool.py WORKERS SECONDS. Prints how many it did.

With 0 seconds it goes on until its standard input ends.
"""

import multiprocessing
import sys
import time

import numpy


def work(stop, products):
    matrix, done = numpy.ones((192, 192)), 0
    while not stop.value:
        matrix @ matrix
        done += 1
    with products.get_lock():
        products.value += done


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    shared = context.RawValue("b"), context.Value("q")
    workers = [context.Process(target=work, args=shared) for _ in range(int(sys.argv[1]))]
    for worker in workers:
        worker.start()
    time.sleep(float(sys.argv[2])) if float(sys.argv[2]) else sys.stdin.read()
    shared[0].value = True
    for worker in workers:
        worker.join()
    print(shared[1].value)
