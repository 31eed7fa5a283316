/* Hide AVX-512, VNNI, bf16 and AMX from a process and its children, to time the paths of a CPU with AVX2 alone.
 *
 *     gcc -O2 -shared -fPIC tools/avx2_only.c -o avx2_only.so
 *     LD_PRELOAD=$PWD/avx2_only.so mmground benchmark
 *
 * Libraries choose their kernels by the instruction CPUID. Linux can make it fault, on a CPU with the flag cpuid_fault,
 * and the handler then answers in its place. mmground reads /proc/cpuinfo, and gets one whose only flag is avx2.
 */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

static void answer(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (info->si_code != SI_KERNEL || memcmp((void *)registers[REG_RIP], "\x0f\xa2", 2)) {
        signal(number, SIG_DFL); /* a real fault, which now ends the process */
        return;
    }
    unsigned leaf = registers[REG_RAX], part = registers[REG_RCX], a, b, c, d;
    syscall(SYS_arch_prctl, ARCH_SET_CPUID, 1);
    __cpuid_count(leaf, part, a, b, c, d);
    syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0);
    if (leaf == 7 && part == 0) b &= ~0xdc230000u, c &= ~0x00005942u, d &= ~0x03c0010cu;
    if (leaf == 7 && part == 1) a = d = 0;
    registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
    registers[REG_RIP] += 2;
}

int open64(const char *path, int flags, ...) {
    if (!strcmp(path, "/proc/cpuinfo")) {
        int file = memfd_create("cpuinfo", MFD_CLOEXEC);
        dprintf(file, "model name : a CPU under avx2_only\nflags : avx2\n");
        lseek(file, 0, SEEK_SET);
        return file;
    }
    va_list more;
    va_start(more, flags);
    int mode = va_arg(more, int);
    va_end(more);
    return openat(AT_FDCWD, path, flags, mode);
}

__attribute__((constructor)) static void start(void) {
    struct sigaction action = {.sa_sigaction = answer, .sa_flags = SA_SIGINFO};
    if (sigaction(SIGSEGV, &action, NULL) || syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0)) {
        perror("avx2_only: CPUID cannot be made to fault");
        exit(1);
    }
}
