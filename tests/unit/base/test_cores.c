/* The default number of threads, on made-up trees of /proc and /sys. */
#include "base/machine.h"
#include "support/support.h"

#include <stdio.h>

enum { N_PROCESSORS = 16 };

static const char *tree; /* the folder that stands for the root */

static void write_file(const char *name, const char *text) {
    char path[256];
    snprintf(path, sizeof path, "%s/%s", tree, name);
    scratch_text(path, text);
}

static void write_siblings(int processor, const char *format, int first, int second) {
    char name[96], list[32];
    snprintf(name, sizeof name, "sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", processor);
    snprintf(list, sizeof list, "%d%s%d\n", first, format, second);
    write_file(name, list);
}

static size_t cores_for(unsigned affinity) {
    bool is_allowed[N_PROCESSORS];
    for (size_t i = 0; i < N_PROCESSORS; i++)
        is_allowed[i] = affinity >> i & 1;
    return ag__usable_cores_under(scratch_path(tree), is_allowed, N_PROCESSORS);
}

static void a_core_counts_once_if_any_of_its_processors_is_allowed(void **state) {
    (void)state;
    tree = "far siblings";
    assert_int_equal(cores_for(0xffff), 16); /* with no files to go by */
    for (int i = 0; i < N_PROCESSORS; i++)
        write_siblings(i, ",", i % 8, i % 8 + 8);
    assert_int_equal(cores_for(0xffff), 8);
    assert_int_equal(cores_for(0x0303), 2);
    assert_int_equal(cores_for(0x0c03), 4);

    tree = "six pairs and four single cores";
    for (int i = 0; i < 12; i++)
        write_siblings(i, "-", i / 2 * 2, i / 2 * 2 + 1);
    assert_int_equal(cores_for(0xffff), 10);
    assert_int_equal(cores_for(0x0006), 2);
}

static void the_lowest_quota_of_version_2_holds(void **state) {
    (void)state;
    tree = "version 2";
    write_file("proc/self/cgroup", "0::/jobs/a:b\n");
    write_file("sys/fs/cgroup/jobs/a:b/cpu.max", "max 100000\n");
    assert_int_equal(cores_for(0xffff), 16);
    write_file("sys/fs/cgroup/jobs/cpu.max", "325000 50000\n");
    assert_int_equal(cores_for(0xffff), 6);
    assert_int_equal(cores_for(0x0007), 3);
    write_file("sys/fs/cgroup/jobs/a:b/cpu.max", "20000 100000\n");
    assert_int_equal(cores_for(0xffff), 1);
    write_file("sys/fs/cgroup/jobs/a:b/cpu.max", "100000 0\n");
    assert_int_equal(cores_for(0xffff), 6);
}

/* In a container the list names the host's group, but that group is mounted as the root. */
static void version_1_is_found_by_its_controller(void **state) {
    (void)state;
    tree = "version 1";
    write_file("proc/self/cgroup", "junk\n5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n0::/\n");
    write_file("sys/fs/cgroup/cpu/other/cpu.cfs_quota_us", "100000\n");
    write_file("sys/fs/cgroup/cpu/other/cpu.cfs_period_us", "100000\n");
    write_file("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
    write_file("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
    assert_int_equal(cores_for(0xffff), 16);
    write_file("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "400000\n");
    assert_int_equal(cores_for(0xffff), 4);
    write_file("sys/fs/cgroup/cpu/docker/abc/cpu.cfs_period_us", "100000\n");
    write_file("sys/fs/cgroup/cpu/docker/abc/cpu.cfs_quota_us", "200000\n");
    assert_int_equal(cores_for(0xffff), 2);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_core_counts_once_if_any_of_its_processors_is_allowed),
        cmocka_unit_test(the_lowest_quota_of_version_2_holds),
        cmocka_unit_test(version_1_is_found_by_its_controller),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
