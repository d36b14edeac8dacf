// Linked into the static binary alone.
//
// A static glibc still loads the modules that the machine's /etc/nsswitch.conf names, and crashes in some, such as
// myhostname. So this keeps it to those that are built in, as musl and Go are.
#include <nss.h>

#if !__GLIBC_PREREQ(2, 34)
#error "a static build needs glibc 2.34 or later, which has the files and dns modules built in"
#endif

__attribute__((constructor)) static void use_built_in_lookups(void) {
    __nss_configure_lookup("hosts", "files dns");
    __nss_configure_lookup("passwd", "files");
}
