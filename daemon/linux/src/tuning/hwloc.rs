//! What hwloc knows of the machine: cores, caches, packages, and what our cpuset keeps us from.

use std::sync::{Mutex, PoisonError};

use hwlocality::Topology;
use hwlocality::object::TopologyObject;
use hwlocality::object::attributes::ObjectAttributes;
use hwlocality::object::types::ObjectType;
use hwlocality::topology::builder::BuildFlags;
use numasteer_model::idset::{IdSet, Numbered};
use numasteer_model::topology::Cache;
use numasteer_model::{Bytes, CpuSet, NodeSet};

use super::Root;
use crate::{Error, Result};

/// hwloc takes another root only from the environment, which the whole process shares.
static ENVIRONMENT: Mutex<()> = Mutex::new(());

#[derive(Default)]
pub(super) struct Hardware {
    pub cores: Vec<CpuSet>,
    pub packages: Vec<CpuSet>,
    pub last_level_caches: Vec<Cache>,
    pub forbidden_cpus: CpuSet,
    pub forbidden_nodes: NodeSet,
}

pub(super) fn read(root: &Root) -> Result<Hardware> {
    let topology = load(root)?;
    let groups = |kind| {
        let cpusets = topology.objects_with_type(kind).filter_map(|object| object.cpuset());
        cpusets.map(|cpus| ids(cpus.iter_set())).collect()
    };
    let (cpus, nodes): (CpuSet, NodeSet) =
        (ids(topology.cpuset().iter_set()), ids(topology.nodeset().iter_set()));
    Ok(Hardware {
        cores: groups(ObjectType::Core),
        packages: groups(ObjectType::Package),
        last_level_caches: last_level_caches(&topology),
        forbidden_cpus: cpus.difference(&ids(topology.allowed_cpuset().iter_set())),
        forbidden_nodes: nodes.difference(&ids(topology.allowed_nodeset().iter_set())),
    })
}

/// The outermost cache above each CPU, which on a hybrid processor need not be of one level.
fn last_level_caches(topology: &Topology) -> Vec<Cache> {
    let is_cache = |object: &&TopologyObject| object.object_type().is_cpu_data_cache();
    let outermost =
        topology.objects().filter(is_cache).filter(|it| !it.ancestors().any(|it| is_cache(&it)));
    let cache = |object: &TopologyObject| {
        let size = match object.attributes() {
            Some(ObjectAttributes::Cache(cache)) => cache.size().map(|size| Bytes(size.get())),
            _ => None,
        };
        Some(Cache { cpus: ids(object.cpuset()?.iter_set()), size_bytes: size })
    };
    let mut caches: Vec<Cache> = outermost.filter_map(cache).collect();
    caches.sort_by_key(|cache| cache.cpus.first());
    caches
}

fn ids<T: Numbered>(indices: impl Iterator<Item = impl Into<usize>>) -> IdSet<T> {
    indices.map(|index| T::from(index.into() as u32)).collect()
}

fn load(root: &Root) -> Result<Topology> {
    let _turn = ENVIRONMENT.lock().unwrap_or_else(PoisonError::into_inner);
    if root.is_live() {
        return build();
    }
    // SAFETY: only a captured root gets here, and numasteerctl reads one before it starts any
    // thread. In tests the environment's only reader outside std's own lock is hwloc, and
    // every call to it holds `ENVIRONMENT`.
    unsafe {
        std::env::set_var("HWLOC_FSROOT", root.path(""));
        std::env::set_var("HWLOC_HIDE_ERRORS", "2");
    }
    let topology = build();
    // SAFETY: as above.
    unsafe { std::env::remove_var("HWLOC_FSROOT") };
    topology
}

fn build() -> Result<Topology> {
    let failed = |error: &dyn std::fmt::Display| Error::invalid("reading the topology", error);
    // Probing with CPUID would move this thread over every CPU.
    let flags = BuildFlags::INCLUDE_DISALLOWED
        | BuildFlags::DONT_CHANGE_BINDING
        | BuildFlags::IGNORE_CPU_KINDS;
    let builder = Topology::builder().with_flags(flags).map_err(|error| failed(&error))?;
    builder.build().map_err(|error| failed(&error))
}
