//! CPU weights and CPUs for other units, through drop-ins of our own under /run.
//!
//! `systemctl set-property` cannot be taken back: an emptied property still hides the unit file's. A
//! drop-in can be removed, and is in force from the first moment of a unit that starts later.

mod units;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use numasteer_linux::steering::{load, process};
use numasteer_linux::{Context, durable};
use numasteer_model::classes::{Neighbour, NeighbourStatus};
use numasteer_model::policy::nearest;
use numasteer_model::{CpuSet, Pid};
use serde::{Deserialize, Serialize};

use self::units::Unit;
use crate::Result;

const VERSION: u32 = 1;
const UNITS: &str = "/run/systemd/system";
const DROP_IN: &str = "00-numasteer.conf";
/// Its last line, if it has one.
const CPUS: &str = "AllowedCPUs=";

/// The units that may have our drop-in.
#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Record {
    units: BTreeSet<String>,
}

/// Brings the drop-ins in line with `wanted`. A unit that holds one of the `servers` gets none.
pub fn tend(
    state_dir: &Path,
    wanted: &[(Neighbour, Option<CpuSet>)],
    servers: &[Pid],
) -> Result<Vec<NeighbourStatus>> {
    let names: Vec<&str> = wanted.iter().map(|(it, _)| it.unit.as_str()).collect();
    let ours = servers.iter().copied().chain([Pid(std::process::id())]);
    let cgroups: Vec<String> = ours.filter_map(|pid| process::read(pid, "cgroup").ok()).collect();
    let mut found = units::show(&names)?;
    let plans: Vec<Plan> =
        wanted.iter().zip(&found).map(|(it, unit)| Plan::of(it, unit, &cgroups)).collect();
    let texts =
        plans.iter().filter_map(|plan| Some((plan.neighbour.unit.clone(), plan.drop_in()?)));
    if install(state_dir, &texts.collect())? {
        found = units::show(&names)?;
    }
    let known = if found.iter().all(|unit| unit.exists) { Vec::new() } else { units::all()? };
    Ok(plans.into_iter().zip(found).map(|(plan, unit)| plan.status(unit, &known)).collect())
}

/// Removes every drop-in of this state directory's daemon.
pub fn release(state_dir: &Path) -> Result<()> {
    install(state_dir, &BTreeMap::new()).map(drop)
}

/// What is left of the policy's wishes for one unit once the operator's have had their way.
struct Plan {
    neighbour: Neighbour,
    cpus: Option<CpuSet>,
    remarks: Vec<String>,
}

impl Plan {
    fn of(
        (neighbour, cpus): &(Neighbour, Option<CpuSet>),
        unit: &Unit,
        cgroups: &[String],
    ) -> Self {
        let mut plan =
            Self { neighbour: neighbour.clone(), cpus: cpus.clone(), remarks: Vec::new() };
        if cgroups.iter().any(|membership| unit.holds(membership)) {
            (plan.neighbour.weight, plan.cpus) = (None, None);
            plan.remarks
                .push("it holds PostgreSQL or numasteer itself, so it is left alone".into());
        }
        let mut keeps = |keys: &[&str]| {
            let file = unit.file_that_sets(keys, DROP_IN);
            plan.remarks
                .extend(file.map(|file| format!("it keeps the {} of {}", keys[0], file.display())));
            file.is_some()
        };
        plan.neighbour.weight.take_if(|_| keeps(&["CPUWeight", "CPUShares"]));
        plan.cpus.take_if(|_| keeps(&["AllowedCPUs", "CPUAffinity"]));
        plan
    }

    fn drop_in(&self) -> Option<String> {
        let weight = self.neighbour.weight.map(|weight| format!("CPUWeight={weight}\n"));
        let cpus = self.cpus.as_ref().map(|cpus| format!("{CPUS}{cpus}\n"));
        let lines =
            Some(weight.into_iter().chain(cpus).collect::<String>()).filter(|it| !it.is_empty())?;
        let section = match self.neighbour.unit.rsplit('.').next() {
            Some("slice") => "Slice",
            Some("scope") => "Scope",
            _ => "Service",
        };
        Some(format!("# From `neighbours` in numasteer's policy.\n[{section}]\n{lines}"))
    }

    fn status(mut self, unit: Unit, known: &[String]) -> NeighbourStatus {
        let (weight, cpus) = (unit.weight(), unit.cpus());
        let name = self.neighbour.unit;
        if !unit.exists {
            let hint = nearest(&name, known).map(|near| format!("; did you mean `{near}`?"));
            self.remarks.push(format!("there is no such unit{}", hint.unwrap_or_default()));
        }
        let lacks_weight = self.neighbour.weight.is_some_and(|it| Some(it) != weight);
        let lacks_cpus =
            self.cpus.is_some_and(|it| !cpus.as_ref().is_some_and(|now| now.is_subset(&it)));
        if unit.is_running() && (lacks_weight || lacks_cpus) {
            let what = if lacks_weight { "weight" } else { "CPUs; that takes cgroup v2" };
            self.remarks.push(format!("its cgroup does not show the policy's {what}"));
        }
        let reason = (!self.remarks.is_empty()).then(|| self.remarks.join("; "));
        NeighbourStatus { unit: name, is_running: Some(unit.is_running()), weight, cpus, reason }
    }
}

/// Returns whether anything changed.
fn install(state_dir: &Path, texts: &BTreeMap<String, String>) -> Result<bool> {
    let path = state_dir.join("neighbours.json");
    let before: Record = durable::load(&path, VERSION)?.unwrap_or_default();
    let after = Record { units: texts.keys().cloned().collect() };
    let both = Record { units: &before.units | &after.units };
    let is_stale =
        |unit: &String| fs::read_to_string(drop_in(unit)).ok().as_ref() != texts.get(unit);
    if before == after && !after.units.iter().any(is_stale) {
        return Ok(false);
    }
    if both != before {
        durable::store(&path, VERSION, &both)?;
    }
    widen(both.units.iter().filter(|unit| !texts.get(*unit).is_some_and(|it| it.contains(CPUS))))?;
    for unit in &both.units {
        let file = drop_in(unit);
        let dir = file.parent().unwrap_or(&file);
        if let Some(text) = texts.get(unit) {
            fs::create_dir_all(dir).at(dir)?;
            durable::write(&file, text.as_bytes())?;
        } else {
            durable::remove(&file)?;
            let _kept_unless_empty = fs::remove_dir(dir);
        }
    }
    units::reload(both.units.iter())?;
    match after.units.is_empty() {
        true => durable::remove(&path)?,
        false => durable::store(&path, VERSION, &after)?,
    }
    Ok(true)
}

/// The kernel refuses to empty the cpuset of a cgroup with members, so one that systemd is merely
/// told to forget would stay as it is.
fn widen<'a>(units: impl Iterator<Item = &'a String>) -> Result<()> {
    let narrowed = units.filter_map(|unit| {
        let text = fs::read_to_string(drop_in(unit)).ok()?;
        Some((unit, text.split_once(CPUS)?.0.to_owned()))
    });
    let narrowed: Vec<_> = narrowed.collect();
    if narrowed.is_empty() {
        return Ok(());
    }
    let all = load::possible_cpus()?;
    for (unit, start) in &narrowed {
        durable::write(&drop_in(unit), format!("{start}{CPUS}{all}\n").as_bytes())?;
    }
    units::reload(narrowed.iter().map(|(unit, _)| *unit))
}

fn drop_in(unit: &str) -> PathBuf {
    Path::new(UNITS).join(format!("{unit}.d")).join(DROP_IN)
}
