# Reads SECTORS sectors from SOURCE through the BIOS, prints them on QEMU's debug
# console, writes them back at DESTINATION, and exits with SUCCESS. Those four
# symbols are given on the assembler's command line.

        .set DEBUG_CONSOLE, 0xe9
        .set DEBUG_EXIT, 0xf4
        .set BUFFER, 0x8000
        .set EXTENDED_READ, 0x4200
        .set EXTENDED_WRITE, 0x4300

        .code16
        .globl _start
_start: xor %ax, %ax
        mov %ax, %ds
        cld

        # The BIOS left the boot drive's number in %dl.
        mov $EXTENDED_READ, %ax
        mov $packet, %si
        int $0x13
        jc failed

        movl $DESTINATION, sector
        mov $EXTENDED_WRITE, %ax
        mov $packet, %si
        int $0x13
        jc failed

        mov $BUFFER, %si
        mov $SECTORS * 512, %cx
        mov $DEBUG_CONSOLE, %dx
        rep outsb

        mov $SUCCESS, %ah
failed: mov %ah, %al                    # Otherwise the BIOS's error code.
        out %al, $DEBUG_EXIT

        # The disk address packet of INT 13h's extensions.
        .balign 4
packet: .word 16, SECTORS, BUFFER, 0
sector: .quad SOURCE

        .org 510
        .word 0xaa55
