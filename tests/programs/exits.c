/* Functions that end in each of the ways that workload/exits.py tells apart. */
extern int elsewhere(int);
__attribute__((cold)) extern void complain(int);

__attribute__((noinline)) int plain(int number)
{
	return elsewhere(number) + 1;
}

int with_cold_part(int number)
{
	if (elsewhere(number)) {
		complain(number);
		return elsewhere(2) * number;
	}
	return 0;
}

int tail_calls_plain(int number)
{
	return plain(number * 3);
}

int tail_calls_elsewhere(int number)
{
	return elsewhere(number * 3);
}

int tail_calls_a_pointer(int (*function)(int))
{
	return function(3);
}

#ifdef __x86_64__
#define ASSEMBLED(name, code) \
	__asm__(".text; .globl " #name "; .type " #name ", @function; " #name ": " code "; .size " #name ", . - " #name)

/* Each holds the byte of `ret`, c3, where a breakpoint would change what the function does. */
ASSEMBLED(with_c3_in_an_operand, "mov $0xc3c3c3c3, %eax; ret");
ASSEMBLED(with_data_after_it, "movzbl 1f(%rip), %eax; ret; 1: .byte 0xc3");
ASSEMBLED(jumps_into_an_instruction, "jmp 1f; .byte 0xb0; 1: .byte 0xb0, 0xc3; ret");
ASSEMBLED(with_an_unknown_instruction, ".byte 0x0f, 0x0f, 0xc3, 0x9e; ret");
ASSEMBLED(may_tail_call_elsewhere, "test %edi, %edi; jne elsewhere@plt; ret");

/* Each can end at a return that is not its own, and that no branch of its own leads to. */
#define UNWOUND(name, code) ASSEMBLED(name, ".cfi_startproc; " code "; .cfi_endproc")
UNWOUND(runs_on, "test %edi, %edi; jne 1f; ret; 1: inc %edi");
UNWOUND(run_into, ".Lrun_into: mov %edi, %eax; ret");
UNWOUND(thunk, ".Lthunk: inc %edi; jmp .Lrun_into");
UNWOUND(switches_to_a_thunk, "test %edi, %edi; jne 1f; ret; 1: notrack jmp *%rsi; jmp .Lthunk");
UNWOUND(ends_in_abort, "test %edi, %edi; jne 1f; ret; 1: call abort@plt");
UNWOUND(after_abort, "ret");
#endif
