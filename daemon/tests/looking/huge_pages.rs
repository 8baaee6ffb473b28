//! Huge pages with no pool, on a real server. No kernel setting changes: a preloaded library
//! aligns the segment, as the kernel does under `host.hugepages: transparent`.

use std::fs;
use std::process::Command;

use numasteer_controllers::huge_pages::inspect;
use numasteer_linux::steering::{process, transparent};
use numasteer_model::Bytes;
use numasteer_testkit::{Cluster, Place, Site, run, wait_until};
use serde_json::{Value, json};

/// Puts large shared anonymous mappings at OFFSET from a huge page's boundary, and has no pool.
const PLACING_LIBRARY: &str = r"
#define _GNU_SOURCE
#include <errno.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
void *mmap(void *at, size_t size, int access, int flags, int file, off_t offset) {
    const long huge = 2 << 20;
    if (flags & MAP_HUGETLB) return errno = ENOMEM, MAP_FAILED;
    if (!at && flags & MAP_SHARED && flags & MAP_ANONYMOUS && size > huge) {
        long room = syscall(SYS_mmap, 0, size + 2 * huge, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        at = (void *)(((room + huge - 1) & -huge) + OFFSET);
        flags |= MAP_FIXED;
    }
    return (void *)syscall(SYS_mmap, at, size, access, flags, file, offset);
}";

/// Under another setting the kernel makes huge pages by itself, or lets nobody make them.
pub fn can_collapse() -> bool {
    let kernel = transparent::kernel();
    let is_usual = ["never", "advise"].contains(&&*kernel.shmem);
    nix::unistd::geteuid().is_root() && is_usual && kernel.obstacle(true, false).is_none()
}

fn start(cluster: &mut Cluster, place: Place, offset: u32) {
    let [source, library] = ["placing.c", "placing.so"].map(|it| cluster.data_dir.join(it));
    fs::write(&source, PLACING_LIBRARY).unwrap();
    let options = ["-shared", "-fPIC", &format!("-DOFFSET={offset}"), "-o"];
    run(Command::new("cc").args(options).args([&library, &source]));
    let mut outer = Command::new("env");
    let seen_as = if place == Place::Container { "/data/placing.so".into() } else { library };
    outer.env("LD_PRELOAD", seen_as);
    cluster.start_through(outer);
}

fn site_for(place: Place, placement: Value) -> (Site, Cluster) {
    let site = Site::new("");
    let cluster = Cluster::create(&site, "theirs", place, None, &[]);
    // A backend that shares its scan with workers maps only part of the table.
    cluster.configure("shared_buffers = 256MB\nmax_parallel_workers_per_gather = 0");
    let engine = json!({"mode": "attach", "data_dir": cluster.data_dir});
    let policy = json!({"version": 1, "engine": engine, "placement": placement});
    site.write("policy.yaml", &policy.to_string());
    (site, cluster)
}

/// Fills about 40 MB of buffers.
fn fill(cluster: &Cluster, table: &str) {
    cluster.sql(&format!("CREATE UNLOGGED TABLE {table} (id int, text text)"));
    cluster.sql(&format!(
        "INSERT INTO {table} SELECT id, repeat(md5(id::text), 30) FROM generate_series(1, 36000) id"
    ));
}

fn number(status: &Value, name: &str) -> u64 {
    status["clusters"][0]["huge_pages"][name].as_u64().unwrap_or(0)
}

#[track_caller]
fn wait_for_state(site: &Site, state: &str, words: &str) -> Value {
    site.wait_for(&format!("{state}: {words}"), |status| {
        let (found, reason) = (
            &status["clusters"][0]["huge_pages"]["state"],
            &status["clusters"][0]["huge_pages"]["reason"],
        );
        found == state && reason.as_str().unwrap_or_default().contains(words)
    })
}

pub fn a_segment_is_collapsed_as_it_fills(place: Place) {
    let (mut site, mut cluster) = site_for(place, json!({"strategy": "interleave"}));
    start(&mut cluster, place, 0);
    fill(&cluster, "first");
    let digest = || cluster.sql("SELECT md5(string_agg(text, '' ORDER BY id)) FROM first");
    let (data, before) = (digest(), inspect(cluster.pid()).unwrap());
    assert_eq!((before.is_aligned, before.huge_bytes), (true, Some(Bytes::ZERO)));

    site.start();
    let wait_for_huge = |megabytes| {
        site.wait_for("huge pages", |status| {
            status["clusters"][0]["huge_pages"]["state"] == "done"
                && number(status, "huge_bytes") >= Bytes::mib(megabytes).0
        })
    };
    let status = wait_for_huge(38);
    let after = inspect(cluster.pid()).unwrap();
    assert_eq!(number(&status, "collapsed_bytes"), number(&status, "huge_bytes"));
    let grown = after.used_bytes.unwrap().saturating_sub(before.used_bytes.unwrap());
    assert!(grown.0 * 50 <= after.segment_bytes.0, "it allocated {grown}");
    assert!(number(&status, "page_table_bytes") > 0);
    assert!(site.ctl(&["status"]).contains("page tables take"));
    assert_eq!(digest(), data);

    // What the kernel says that a new backend has mapped as huge pages.
    let mapped = cluster.sql(
        "SELECT substring(pg_read_file('/proc/self/smaps_rollup') FROM 'ShmemPmdMapped: +(\\d+)')
           FROM (SELECT count(*) FROM first) AS scanned WHERE count > 0",
    );
    assert!(mapped.trim().parse::<u64>().unwrap() >= 34 << 10, "{mapped} kB");
    let postmaster = process::read(cluster.pid(), "smaps_rollup").unwrap();
    let mapped = postmaster.lines().find_map(|line| line.strip_prefix("ShmemPmdMapped:")).unwrap();
    assert!(
        mapped.trim().parse::<Bytes>().unwrap() < Bytes::mib(20),
        "the postmaster has {mapped}"
    );

    site.ctl(&["pause"]);
    fill(&cluster, "second");
    let paused = wait_for_state(&site, "held", "paused");
    assert!(number(&paused, "huge_bytes") < Bytes::mib(60).0);
    site.ctl(&["resume"]);
    let daemon = wait_for_huge(78)["daemon_pid"].clone();

    cluster.stop();
    wait_until("the daemon holds nothing of the segment", || {
        let files = fs::read_dir(format!("/proc/{daemon}/fd")).unwrap().flatten();
        let files: Vec<_> = files.filter_map(|file| fs::read_link(file.path()).ok()).collect();
        let maps = fs::read_to_string(format!("/proc/{daemon}/maps")).unwrap();
        !format!("{files:?}{maps}").contains("/dev/zero")
            && site.status()["clusters"][0]["huge_pages"].is_null()
    });
}

pub fn the_operator_wins_and_status_says_why() {
    let (mut site, mut cluster) = site_for(Place::Host, json!({}));
    start(&mut cluster, Place::Host, 4096);
    site.start();
    let state =
        if transparent::kernel().shmem == "never" { "unavailable" } else { "needs_restart" };
    assert_eq!(
        wait_for_state(&site, state, "restart")["clusters"][0]["huge_pages"]["is_aligned"],
        false
    );

    let stays_small = |cluster: &Cluster, words| {
        fill(cluster, "filled");
        cluster.sql("DROP TABLE filled");
        assert_eq!(number(&wait_for_state(&site, "off", words), "collapsed_bytes"), 0);
        assert_eq!(inspect(cluster.pid()).unwrap().huge_bytes, Some(Bytes::ZERO));
    };
    cluster.stop();
    cluster.configure("huge_pages = off");
    start(&mut cluster, Place::Host, 0);
    stays_small(&cluster, "the server has `huge_pages = off`");

    cluster.stop();
    cluster.configure("huge_pages = try");
    site.ctl(&["set", "memory.huge_pages", "off"]);
    start(&mut cluster, Place::Host, 0);
    stays_small(&cluster, "`memory.huge_pages: off`");
    site.ctl(&["set", "memory.huge_pages", "auto"]);
    site.wait_for("huge pages", |status| number(status, "collapsed_bytes") > 0);
}
