//! The facts that a policy's conditions ask about.

use numasteer_model::policy::Facts;

use super::{Root, topology};
use crate::Result;

/// What firmware calls itself under the hypervisors that leave no CPU flag, as on arm64.
const HYPERVISORS: [&str; 8] = [
    "QEMU",
    "KVM",
    "VMware",
    "Xen",
    "Virtual Machine",
    "Amazon EC2",
    "Google Compute",
    "OpenStack",
];

pub fn read(root: &Root) -> Result<Facts> {
    let claims = topology::claims(root)?;
    let of_nodes = || {
        let totals = claims.keys().map(|node| topology::meminfo(root, *node).remove("MemTotal"));
        totals.flatten().sum()
    };
    // The first CPU tells it all, and asking hundreds for their clocks is slow.
    let cpuinfo = root.read_start("proc/cpuinfo", 4096).unwrap_or_default();
    Ok(Facts {
        nodes: claims.values().filter(|cpus| !cpus.is_empty()).count(),
        memory: root.meminfo("proc/meminfo").remove("MemTotal").unwrap_or_else(of_nodes),
        arch: architecture(root, &cpuinfo),
        is_virtual: is_virtual(root, &cpuinfo),
    })
}

fn architecture(root: &Root, cpuinfo: &str) -> Option<String> {
    if root.is_live() {
        return nix::sys::utsname::uname().ok()?.machine().to_str().map(String::from);
    }
    let noted = root.read("proc/hwloc-nofile-info").unwrap_or_default();
    let noted = noted.lines().find_map(|line| line.strip_prefix("Architecture: "));
    let is_x86_64 = cpuinfo.split_whitespace().any(|flag| flag == "lm");
    let stated = noted.map(String::from).or_else(|| root.read("proc/sys/kernel/arch").ok());
    stated.or(is_x86_64.then(|| "x86_64".into()))
}

fn is_virtual(root: &Root, cpuinfo: &str) -> bool {
    let firmware = ["sys_vendor", "product_name"]
        .map(|file| root.read(&format!("sys/class/dmi/id/{file}")).unwrap_or_default())
        .join(" ");
    cpuinfo.split_whitespace().any(|flag| flag == "hypervisor")
        || root.exists("sys/hypervisor/type")
        || (HYPERVISORS.iter().any(|name| firmware.contains(name)) && !firmware.contains("metal"))
}
