//! Gathers what `doctor` judges the host by.

use numasteer_linux::Result;
use numasteer_linux::tuning::{Root, pool, topology};
use numasteer_model::doctor::HostEvidence;

use super::files;
use super::rivals::Rivals;

const CLOCKS: &str = "sys/devices/system/clocksource/clocksource0";

pub fn gather(root: &Root) -> Result<HostEvidence> {
    let topology = topology::read(root)?;
    let value = |path: &str| files::value(root, path).ok();
    let free = |id| {
        let mut memory = topology::meminfo(root, id);
        Some((id, memory.remove("MemFree")? + memory.remove("Inactive(file)").unwrap_or_default()))
    };
    let rivals = Rivals::find(root);
    let clocks = value(&format!("{CLOCKS}/available_clocksource")).unwrap_or_default();
    Ok(HostEvidence {
        numa_balancing: value("proc/sys/kernel/numa_balancing"),
        transparent_hugepages: value("sys/kernel/mm/transparent_hugepage/enabled"),
        zone_reclaim: value("proc/sys/vm/zone_reclaim_mode"),
        clocksource: value(&format!("{CLOCKS}/current_clocksource")),
        other_clocksources: clocks.split_whitespace().map(String::from).collect(),
        free: topology.nodes.iter().filter_map(|node| free(node.id)).collect(),
        pools: pool::read_all(root),
        pages_asked: pages_asked(root, &rivals),
        rivals: ["tuned", "numad"]
            .iter()
            .filter_map(|name| rivals.programs.get(name))
            .cloned()
            .collect(),
        topology,
    })
}

fn pages_asked(root: &Root, rivals: &Rivals) -> Option<(u64, String)> {
    let in_file = rivals.of("proc/sys/vm/nr_hugepages").pop().and_then(|claim| {
        Some((claim.rsplit(' ').next()?.parse().ok()?, claim.split(" sets ").next()?.into()))
    });
    in_file.or_else(|| {
        // A count is for the size named before it, or else for the default size.
        let default_size = pool::default_page_size(root);
        let (mut size, mut asked) = (default_size, None);
        for (name, value) in
            root.read("proc/cmdline").ok()?.split(' ').filter_map(|w| w.split_once('='))
        {
            match name {
                "hugepagesz" => size = value.parse().ok(),
                "hugepages" if size == default_size => asked = value.parse().ok(),
                _ => {}
            }
        }
        Some((asked?, "the kernel's command line".into()))
    })
}
