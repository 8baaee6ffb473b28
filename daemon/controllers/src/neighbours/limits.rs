//! CPU weights and CPUs for other units.

use std::collections::BTreeMap;
use std::path::Path;

use numasteer_linux::steering::{cgroup_masks, process};
use numasteer_model::neighbours::{Neighbour, NeighbourStatus};
use numasteer_model::policy::nearest;
use numasteer_model::{CpuSet, Pid};
use numasteer_postgres::{Result, discover, vouch};

use super::drop_ins::{self, Cpus, Limits};
use super::units::{self, Unit};

const WEIGHT_KEYS: [&str; 2] = ["CPUWeight", "CPUShares"];
const CPU_KEYS: [&str; 2] = ["AllowedCPUs", "CPUAffinity"];

/// Brings the units in line with `wanted`. One that holds any of `servers`, or another server that
/// root has vouched for, is left alone. `known` keeps the names of all units between calls: listing
/// them is slow, and would hold up a release.
pub fn tend(
    state_dir: &Path,
    wanted: &[(Neighbour, Option<CpuSet>)],
    servers: &[Pid],
    known: &mut Vec<String>,
) -> Result<Vec<NeighbourStatus>> {
    let others = discover::clusters_but(|pid| servers.contains(&pid));
    let others = others.iter().filter(|it| vouch::by_host(it)).map(|it| it.pid);
    let cgroup_of = |pid| process::read(pid, "cgroup").ok();
    let host = Host {
        servers: servers.iter().copied().chain(others).filter_map(cgroup_of).collect(),
        daemon: cgroup_of(Pid(std::process::id())),
        needs_masks: cgroup_masks::cpusets_wipe_masks(),
    };
    let mut found = look(wanted)?;
    let plans: Vec<Plan> =
        wanted.iter().zip(&found).map(|(it, found)| Plan::of(it, found, &host)).collect();
    if drop_ins::install(state_dir, &limits_by_unit(&plans))? {
        found = look(wanted)?;
    }
    for (plan, Found { unit, .. }) in plans.iter().zip(&found) {
        if let Some(Cpus::Masks(cpus)) = &plan.limits.cpus {
            unit.cgroups.iter().for_each(|cgroup| cgroup_masks::hold(cgroup, cpus));
        }
    }
    if known.is_empty() && found.iter().any(|it| !it.unit.exists) {
        *known = units::all()?;
    }
    Ok(plans.into_iter().zip(found).map(|(plan, found)| plan.status(found, known)).collect())
}

struct Host {
    /// Each as /proc/PID/cgroup has it.
    servers: Vec<String>,
    daemon: Option<String>,
    needs_masks: bool,
}

#[derive(Default)]
struct Found {
    unit: Unit,
    /// The slice that systemd makes for a template's instances, unless it holds other instances than
    /// the neighbour's. Weights count only among siblings, so this slice has to carry the weight.
    own_slice: Option<Unit>,
}

fn look(wanted: &[(Neighbour, Option<CpuSet>)]) -> Result<Vec<Found>> {
    let names: Vec<&str> = wanted.iter().map(|(it, _)| it.unit.as_str()).collect();
    let find = |(name, unit): (&&str, Unit)| {
        let template = name.split_once('@').map(|(prefix, _)| prefix);
        let own_slice = match template.filter(|it| units::slice_of_template(it) == unit.slice) {
            Some(prefix) => {
                let running = units::cgroups_of(&format!("{prefix}@.service"))?;
                let is_alone = name.contains("@.") || running == unit.cgroups;
                if is_alone { units::show(&[&unit.slice])?.pop() } else { None }
            }
            None => None,
        };
        Ok(Found { unit, own_slice })
    };
    names.iter().zip(units::show(&names)?).map(find).collect()
}

/// The policy's limits for one unit, less those that the operator has set in its own files.
struct Plan {
    unit: String,
    limits: Limits,
    /// The slice that gets the weight too.
    slice: Option<String>,
    remarks: Vec<String>,
}

impl Plan {
    fn of((neighbour, cpus): &(Neighbour, Option<CpuSet>), found: &Found, host: &Host) -> Self {
        let Found { unit, own_slice } = found;
        let (mut weight, mut cpus, mut remarks) = (neighbour.weight, cpus.clone(), Vec::new());
        if host.servers.iter().chain(&host.daemon).any(|membership| unit.holds(membership)) {
            (weight, cpus) = (None, None);
            remarks.push("it holds PostgreSQL or numasteer itself, so it is left alone".into());
        }
        let mut keeps = |unit: &Unit, keys: [&str; 2]| {
            let file = unit.file_that_sets(&keys, drop_ins::NAME);
            remarks.extend(file.map(|it| format!("it keeps the {} of {}", keys[0], it.display())));
            file.is_some()
        };
        weight.take_if(|_| own_slice.iter().chain([unit]).any(|it| keeps(it, WEIGHT_KEYS)));
        cpus.take_if(|_| keeps(unit, CPU_KEYS));

        let parent = &own_slice.as_ref().unwrap_or(unit).slice;
        let is_in_parent = |membership: &String| {
            parent == "-.slice" || membership.split(['/', '\n']).any(|part| part == parent)
        };
        let misses = !host.servers.is_empty() && !host.servers.iter().any(is_in_parent);
        if weight.is_some() && unit.exists && misses {
            remarks.push(format!(
                "its weight counts only within {parent}, where PostgreSQL is not; make that slice \
                 the neighbour"
            ));
        }
        let cpus = cpus.map(if host.needs_masks { Cpus::Masks } else { Cpus::Cpuset });
        let slice = own_slice.as_ref().and(weight).map(|_| unit.slice.clone());
        Self { unit: neighbour.unit.clone(), limits: Limits { weight, cpus }, slice, remarks }
    }

    fn status(mut self, Found { unit, own_slice }: Found, known: &[String]) -> NeighbourStatus {
        let carrier = own_slice.as_ref().unwrap_or(&unit);
        let weight = carrier.weight().filter(|_| unit.is_running());
        let (wanted, cpus) = match self.limits.cpus {
            Some(Cpus::Masks(wanted)) => (Some(wanted), unit.masks()),
            Some(Cpus::Cpuset(wanted)) => (Some(wanted), unit.cpus()),
            None => (None, unit.cpus()),
        };
        if !unit.exists {
            let hint = nearest(&self.unit, known).map(|near| format!("; did you mean `{near}`?"));
            self.remarks.push(format!("there is no such unit{}", hint.unwrap_or_default()));
        }
        let lacks_weight = self.limits.weight.is_some_and(|it| Some(it) != weight);
        let lacks_cpus =
            wanted.is_some_and(|it| !cpus.as_ref().is_some_and(|now| now.is_subset(&it)));
        if unit.is_running() && lacks_weight {
            self.remarks.push("its cgroup does not show the policy's weight".into());
        } else if unit.is_running() && lacks_cpus {
            self.remarks.push(match cpus {
                Some(_) => "some of its processes run on other CPUs than the policy's".into(),
                None => "its cgroup does not show the policy's CPUs; that takes cgroup v2".into(),
            });
        }
        let reason = (!self.remarks.is_empty()).then(|| self.remarks.join("; "));
        let is_running = Some(unit.is_running());
        NeighbourStatus { unit: self.unit, is_running, weight, cpus, reason }
    }
}

/// A slice that the policy names keeps its own weight. Any other gets its heaviest neighbour's.
fn limits_by_unit(plans: &[Plan]) -> BTreeMap<String, Limits> {
    let mut all: BTreeMap<_, _> =
        plans.iter().map(|plan| (plan.unit.clone(), plan.limits.clone())).collect();
    for slice in plans.iter().filter_map(|plan| plan.slice.as_ref()) {
        let inside = plans.iter().filter(|plan| plan.slice.as_ref() == Some(slice));
        let limits = all.entry(slice.clone()).or_default();
        limits.weight = limits.weight.or(inside.filter_map(|plan| plan.limits.weight).max());
    }
    all
}

#[cfg(test)]
mod tests {
    use numasteer_model::classes::Weight;

    use super::*;

    const DEBIAN: &str = "/system.slice/system-postgresql.slice/postgresql@15-main.service";

    fn plan(name: &str, found: Found) -> Plan {
        let host =
            Host { servers: vec![format!("0::{DEBIAN}\n")], daemon: None, needs_masks: false };
        let neighbour = Neighbour { unit: name.into(), weight: Some(Weight(10)), nodes: None };
        Plan::of(&(neighbour, None), &found, &host)
    }

    fn unit(slice: &str, cgroups: &[&str]) -> Unit {
        let cgroups = cgroups.iter().map(|it| (*it).into()).collect();
        Unit { exists: true, slice: slice.into(), cgroups, files: Vec::new() }
    }

    #[test]
    fn a_templates_weight_goes_to_its_slice_unless_postgresql_is_an_instance() {
        let own_slice = || Some(unit("system.slice", &[]));
        let found = Found { unit: unit("system-backup.slice", &[]), own_slice: own_slice() };
        let backup = plan("backup@.service", found);
        let debian = unit("system-postgresql.slice", &[DEBIAN]);
        let debian = plan("postgresql@.service", Found { unit: debian, own_slice: own_slice() });
        assert!(backup.remarks.is_empty() && debian.remarks[0].contains("holds PostgreSQL"));
        let weights = limits_by_unit(&[backup, debian]).into_iter();
        let weighed: Vec<_> = weights.filter_map(|(unit, it)| it.weight.and(Some(unit))).collect();
        assert_eq!(weighed, ["backup@.service", "system-backup.slice"]);
    }

    #[test]
    fn a_weight_that_cannot_count_against_postgresql_says_so() {
        let batch = plan("job.service", Found { unit: unit("batch.slice", &[]), own_slice: None });
        assert!(batch.remarks[0].contains("only within batch.slice"));
    }
}
