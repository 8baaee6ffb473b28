use std::fs;

use tempfile::TempDir;

use super::*;

/// A host of two nodes, with 8 of its 16 GB available. Process 7 is the server.
struct Host(TempDir);

impl Host {
    fn new(membership: &str, swap_mb: u64) -> Self {
        let host = Self(tempfile::tempdir().unwrap());
        let memory = "MemTotal: 17825792 kB\nMemAvailable: 8388608 kB\nHugetlb: 1048576 kB";
        host.write("proc/meminfo", format!("{memory}\nSwapFree: {} kB", swap_mb << 10));
        host.write("proc/7/cgroup", membership);
        host.write("proc/7/status", "Name:\tpostgres\nMems_allowed_list:\t0-1\n");
        host.write("sys/devices/system/node/has_memory", "0-1");
        host
    }

    fn write(&self, file: &str, text: impl AsRef<[u8]>) {
        let path = self.0.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    /// Sizes are in MB. A name with a space after it is a line of `memory.stat`.
    fn cgroup(&self, dir: &str, sizes: &[(&str, u64)]) {
        let mut stat = String::new();
        for (name, size) in sizes.iter().map(|(name, size)| (name, size << 20)) {
            match name.ends_with(' ') {
                true => stat += &format!("{name}{size}\n"),
                false => {
                    self.write(&format!("sys/fs/cgroup/{dir}/memory.{name}"), size.to_string())
                }
            }
        }
        if !stat.is_empty() {
            self.write(&format!("sys/fs/cgroup/{dir}/memory.stat"), stat);
        }
    }

    fn server(&self) -> Headroom {
        Headroom::of(&Root::at(&self.0).unwrap(), Pid(7)).unwrap()
    }

    /// Each scope's total, memory and swap, in MB.
    fn rooms(&self) -> Vec<(Scope, [u64; 3])> {
        let server = self.server();
        let host = of_host(&server.root).unwrap();
        let sizes = |room: Room| [room.total, room.memory, room.swap].map(|size| size.0 >> 20);
        let room = |scope: &Scope| (scope.clone(), sizes(server.room(scope, &host).unwrap()));
        server.scopes().iter().map(room).collect()
    }
}

fn cgroup(path: &str) -> Scope {
    Scope::Cgroup(path.into())
}

#[test]
fn under_version_2_cache_is_room_and_shared_memory_is_not() {
    let host = Host::new("0::/a/b/pool\n", 0);
    let stat = [("file ", 300), ("shmem ", 200), ("active_file ", 30), ("inactive_file ", 70)];
    host.cgroup("a", &[&stat[..], &[("high", 900), ("max", 1000), ("current", 870)]].concat());
    host.cgroup("a/b", &[&stat[..], &[("max", 500), ("current", 400)]].concat());
    host.write("sys/fs/cgroup/a/b/pool/memory.max", "max");
    let host_room = (Scope::Host, [16384, 8192, 0]);
    let rooms = [host_room, (cgroup("/a/b"), [500, 200, 0]), (cgroup("/a"), [900, 130, 0])];
    assert_eq!(host.rooms(), rooms);
    assert_eq!(host.server().tightest().unwrap().0, cgroup("/a"));
    assert_eq!(host.server().cgroups.least_free(), Some(Bytes::mib(30)));

    host.write("proc/8/cgroup", "0::/a/backup\n");
    let shares = |path| host.server().is_shared_with(&cgroup(path), Pid(8));
    assert_eq!(["/a", "/a/b"].map(shares), [true, false]);
}

#[test]
fn swap_is_room_only_as_far_as_the_server_may_use_it() {
    let host = Host::new("0::/a/b\n", 4000);
    host.cgroup("a", &[("max", 500), ("current", 500), ("active_file ", 0), ("inactive_file ", 0)]);
    let swap = || Vec::from_iter(host.rooms().into_iter().map(|(_, [.., swap])| swap));
    assert_eq!(swap(), [4000, 4000]);
    host.cgroup("a/b", &[("swap.max", 100), ("swap.current", 40)]);
    assert_eq!(swap(), [60, 60]);
    host.write("proc/sys/vm/swappiness", "0");
    assert_eq!(swap(), [60, 0]);
}

#[test]
fn under_version_1_the_limit_with_swap_counts_too() {
    let host = Host::new("4:memory:/docker/d\n0::/elsewhere\n", 4000);
    host.write("sys/fs/cgroup/memory/docker/memory.limit_in_bytes", "9223372036854771712");
    let stat = [("inactive_file ", 1), ("total_active_file ", 20), ("total_inactive_file ", 80)];
    host.cgroup("memory/docker/d", &stat);
    host.cgroup("memory/docker/d", &[("limit_in_bytes", 700), ("usage_in_bytes", 650)]);
    assert_eq!(host.rooms()[1..], [(cgroup("/docker/d"), [700, 150, 4000])]);
    assert_eq!(host.server().cgroups.least_free(), Some(Bytes::mib(50)));
    for (usage, room) in [(700, [700, 150, 50]), (790, [700, 110, 0])] {
        let sizes = [("memsw.limit_in_bytes", 800), ("memsw.usage_in_bytes", usage)];
        host.cgroup("memory/docker/d", &sizes);
        assert_eq!(host.rooms()[1].1, room);
    }
    assert_eq!(host.server().cgroups.least_free(), Some(Bytes::mib(10)));
}

#[test]
fn a_cpuset_or_a_binding_policy_makes_the_nodes_a_scope() {
    let host = Host::new("0::/\n", 0);
    let pages = |megabytes: u64| (megabytes << 20) / base_page_size().0;
    let zone = |node: u32, free: u64| {
        let [free, low, managed, file, count] = [free, 10, 8000, 50, 3].map(pages);
        format!(
            "Node {node}, zone   Normal\n  pages free     {free}\n        low      {low}\n\
             \x20       managed  {managed}\n        protection: (0, 0)\n\
             \x20     nr_zone_inactive_file {file}\n      nr_zone_active_file {file}\n\
             \x20 pagesets\n    cpu: 0\n      count: {count}\n    cpu: 1\n      count: {count}\n"
        )
    };
    host.write(ZONES, zone(0, 7000) + &zone(1, 200));
    let second = Scope::Nodes("1".parse().unwrap());
    let bound = [(second.clone(), [8000, 290, 0])];
    for (policy, rooms) in [("bind:1", &bound[..]), ("prefer:1", &[]), ("bind:0-1", &[])] {
        host.write("proc/7/numa_maps", format!("55d0c0a00000 {policy} file=/usr/bin/postgres"));
        assert_eq!(host.rooms()[1..], *rooms, "{policy}");
    }
    host.write("proc/7/status", "Mems_allowed_list:\t1\n");
    assert_eq!(host.rooms()[1..], bound);
    let on_cpus = [second, Scope::Host].map(|scope| host.server().free_on_cpus(&scope));
    assert_eq!(on_cpus, [6, 12].map(Bytes::mib));
}
