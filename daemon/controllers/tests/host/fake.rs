//! A made-up host in a temporary directory.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use numasteer_controllers::host::Tuner;
use numasteer_linux::tuning::{Root, TuningError, policy_files, topology};
use numasteer_model::CpuSet;
use numasteer_model::host::report::Row;
use numasteer_model::host::value::normalise;
use numasteer_model::host::{ApplyReport, Plan};
use numasteer_model::layout::Layout;
use numasteer_model::policy::ClusterPolicy;
use numasteer_model::status::EngineNeeds;
use numasteer_model::topology::Topology;
use tempfile::TempDir;

pub const NODES: &str = "sys/devices/system/node";
pub const CPUS: &str = "sys/devices/system/cpu";
pub const THP: &str = "sys/kernel/mm/transparent_hugepage/enabled";
pub const SWAPPINESS: &str = "proc/sys/vm/swappiness";

const SYSCTLS: [(&str, &str); 16] = [
    ("kernel/numa_balancing", "1"),
    ("kernel/sched_autogroup_enabled", "1"),
    ("kernel/shmmax", "33554432"),
    ("kernel/random/boot_id", "first-boot"),
    ("net/core/somaxconn", "128"),
    ("net/ipv4/tcp_rmem", "4096\t131072\t6291456"),
    ("vm/dirty_background_bytes", "0"),
    ("vm/dirty_background_ratio", "10"),
    ("vm/dirty_bytes", "0"),
    ("vm/dirty_ratio", "20"),
    ("vm/min_free_kbytes", "67584"),
    ("vm/overcommit_kbytes", "0"),
    ("vm/overcommit_memory", "0"),
    ("vm/overcommit_ratio", "50"),
    ("vm/swappiness", "60"),
    ("vm/zone_reclaim_mode", "1"),
];

pub struct Fake {
    dir: TempDir,
    pub needs: EngineNeeds,
}

impl Fake {
    /// Two nodes, each with four CPUs and 128 GB.
    pub fn new() -> Self {
        Self::with_nodes(&[(0, "0-3", 128), (1, "4-7", 128)])
    }

    /// Each node's id, CPUs and gigabytes.
    pub fn with_nodes(nodes: &[(u32, &str, u64)]) -> Self {
        let fake = Self { dir: tempfile::tempdir().unwrap(), needs: EngineNeeds::default() };
        let mut online = CpuSet::new();
        for (id, cpus, gigabytes) in nodes {
            let dir = format!("{NODES}/node{id}");
            let row = nodes.iter().map(|(to, ..)| if to == id { "10" } else { "20" });
            fake.put(&format!("{dir}/distance"), &row.collect::<Vec<_>>().join(" "));
            fake.put(&format!("{dir}/cpulist"), cpus);
            fake.node_memory(*id, *gigabytes, *gigabytes);
            fake.pool(*id, 2048, 0, 0);
            online = online.union(&cpus.parse().unwrap());
        }
        fake.put(&format!("{CPUS}/online"), &online.to_string());
        fake.put(&format!("{CPUS}/present"), &online.to_string());
        let total = nodes.iter().map(|node| node.2 << 20).sum();
        fake.meminfo(&[("MemTotal", total), ("MemAvailable", total), ("Hugepagesize", 2048)]);
        SYSCTLS.iter().for_each(|(name, value)| fake.put(&format!("proc/sys/{name}"), value));
        fake.put(THP, "[always] madvise never");
        fake
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.dir.path().join(file)
    }

    pub fn put(&self, file: &str, content: &str) {
        fs::create_dir_all(self.path(file).parent().unwrap()).unwrap();
        fs::write(self.path(file), format!("{content}\n")).unwrap();
    }

    pub fn link(&self, file: &str, target: impl AsRef<Path>) {
        fs::create_dir_all(self.path(file).parent().unwrap()).unwrap();
        let _ = fs::remove_file(self.path(file));
        symlink(target, self.path(file)).unwrap();
    }

    pub fn get(&self, file: &str) -> String {
        normalise(&fs::read_to_string(self.path(file)).unwrap())
    }

    /// Sets figures in /proc/meminfo, in kB.
    pub fn meminfo(&self, figures: &[(&str, u64)]) {
        let old = fs::read_to_string(self.path("proc/meminfo")).unwrap_or_default();
        let kept =
            old.lines().filter(|line| !figures.iter().any(|(name, _)| line.starts_with(name)));
        let new = figures.iter().map(|(name, kb)| format!("{name}:   {kb} kB"));
        self.put("proc/meminfo", &kept.map(String::from).chain(new).collect::<Vec<_>>().join("\n"));
    }

    /// In gigabytes.
    pub fn node_memory(&self, id: u32, total: u64, free: u64) {
        let (total, free) = (total << 20, free << 20);
        let figures = format!("Node {id} MemTotal: {total} kB\nNode {id} MemFree: {free} kB");
        self.put(&format!("{NODES}/node{id}/meminfo"), &figures);
    }

    /// Only a pool with pages in use has `free_hugepages`, since no kernel keeps it current.
    pub fn pool(&self, node: u32, page_kb: u64, pages: u64, in_use: u64) {
        self.put(&pool_file(node, page_kb, "nr"), &pages.to_string());
        let free = pool_file(node, page_kb, "free");
        let _ = fs::remove_file(self.path(&free));
        if in_use > 0 {
            self.put(&free, &(pages - in_use).to_string());
        }
    }

    /// The pages on nodes 0 and 1.
    pub fn pages(&self, page_kb: u64) -> [u64; 2] {
        [0, 1].map(|node| self.get(&pool_file(node, page_kb, "nr")).parse().unwrap())
    }

    /// Every kernel file.
    pub fn values(&self) -> BTreeMap<PathBuf, String> {
        let (mut values, mut dirs) = (BTreeMap::new(), vec![self.path("proc"), self.path("sys")]);
        while let Some(dir) = dirs.pop() {
            for entry in fs::read_dir(dir).unwrap().map(Result::unwrap) {
                if entry.file_type().unwrap().is_dir() {
                    dirs.push(entry.path());
                } else if let Ok(content) = fs::read_to_string(entry.path()) {
                    values.insert(entry.path(), normalise(&content));
                }
            }
        }
        values
    }

    pub fn root(&self) -> Root {
        Root::at(self.dir.path()).unwrap()
    }

    pub fn host(&self) -> Tuner {
        Tuner::new(self.root(), self.path("state"))
    }

    pub fn journal(&self) -> Option<PathBuf> {
        let mut files = fs::read_dir(self.path("state")).ok()?.map(|entry| entry.unwrap().path());
        files.find(|file| file.extension().is_some_and(|end| end == "json"))
    }

    pub fn topology(&self) -> Topology {
        topology::read(&self.root()).unwrap()
    }

    pub fn load_file(&self, file: &str) -> Result<ClusterPolicy, TuningError> {
        Ok(policy_files::Loader::default()
            .load(self.path(file).to_str().unwrap(), &self.root())?
            .policy
            .defaults)
    }

    pub fn load(&self, yaml: impl AsRef<[u8]>) -> Result<ClusterPolicy, TuningError> {
        fs::write(self.path("policy.yaml"), yaml).unwrap();
        self.load_file("policy.yaml")
    }

    pub fn policy(&self, yaml: &str) -> ClusterPolicy {
        self.load(yaml).unwrap_or_else(|error| panic!("{error}"))
    }

    pub fn layout(&self, yaml: &str) -> Layout {
        Layout::resolve(&self.policy(yaml), &self.topology()).unwrap()
    }

    pub fn plan(&self, yaml: &str) -> Plan {
        self.host().plan(&self.policy(yaml), &self.needs).unwrap()
    }

    pub fn try_apply(&self, yaml: &str) -> Result<ApplyReport, TuningError> {
        self.host().apply(&self.load(yaml)?, &self.needs)
    }

    pub fn apply(&self, yaml: &str) -> ApplyReport {
        self.try_apply(yaml).unwrap()
    }

    /// The message of an apply that must fail, having changed nothing.
    pub fn refusal(&self, yaml: &str, is_bad_policy: bool) -> String {
        let before = self.values();
        let error = self.try_apply(yaml).unwrap_err();
        assert_eq!(error.is_bad_policy(), is_bad_policy, "{error}");
        assert_eq!((self.values(), self.journal()), (before, None), "{error}");
        error.to_string()
    }

    pub fn bad_policy(&self, yaml: &str) -> String {
        self.refusal(yaml, true)
    }
}

pub fn pool_file(node: u32, page_kb: u64, count: &str) -> String {
    format!("{NODES}/node{node}/hugepages/hugepages-{page_kb}kB/{count}_hugepages")
}

pub fn keys(rows: &[Row]) -> Vec<&str> {
    rows.iter().map(|row| row.key.as_str()).collect()
}

#[track_caller]
pub fn assert_says(text: impl AsRef<str>, parts: &[&str]) {
    for part in parts {
        assert!(text.as_ref().contains(part), "no {part:?} in:\n{}", text.as_ref());
    }
}
