/* GNUstep keeps memory to the end. The stand-in counts its own objects, which this would hide.
 * argz_add_sep is glibc's copy of LOCPATH, which it loses when GNUstep makes a locale. */
const char *__lsan_default_suppressions(void);
const char *__lsan_default_options(void);

const char *__lsan_default_suppressions(void) {
    return "leak:libobjc.so\nleak:libgnustep-base.so\nleak:argz_add_sep\n";
}

const char *__lsan_default_options(void) {
    return "print_suppressions=0";
}

/* GNUstep and GNU's runtime take their own locks in either order while classes initialise. */
const char *__tsan_default_suppressions(void);

const char *__tsan_default_suppressions(void) {
    return "deadlock:libobjc.so\ndeadlock:libgnustep-base.so\n";
}
