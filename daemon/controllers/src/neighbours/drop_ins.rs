//! Our drop-ins under /run, and the record of which units have one.
//!
//! `systemctl set-property` cannot be taken back: an emptied property still hides the unit file's. A
//! drop-in can be removed, and is in force from the first moment of a unit that starts later.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use numasteer_linux::ledger::Cause;
use numasteer_linux::steering::{cgroup_masks, load};
use numasteer_linux::{Context, durable};
use numasteer_model::CpuSet;
use numasteer_model::classes::Weight;
use numasteer_postgres::Result;
use serde::{Deserialize, Serialize};

use super::units;

pub const NAME: &str = "00-numasteer.conf";
const UNITS: &str = "/run/systemd/system";
const RECORD: &str = "neighbours.json";
const VERSION: u32 = 1;
/// One of these starts its last line, if it limits the CPUs.
const CPUSET: &str = "AllowedCPUs=";
const MASK: &str = "CPUAffinity=";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Limits {
    pub weight: Option<Weight>,
    pub cpus: Option<Cpus>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Cpus {
    Cpuset(CpuSet),
    /// Where a cpuset would wipe out the masks of other units' processes.
    Masks(CpuSet),
}

/// The units that may have our drop-in.
#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Record {
    units: BTreeSet<String>,
}

impl Limits {
    fn text(&self, unit: &str) -> String {
        let section = match unit.rsplit('.').next() {
            Some("slice") => "Slice",
            Some("scope") => "Scope",
            _ => "Service",
        };
        let weight = self.weight.map(|weight| format!("CPUWeight={weight}\n")).unwrap_or_default();
        let cpus = match &self.cpus {
            None => String::new(),
            Some(Cpus::Cpuset(cpus)) => format!("{CPUSET}{cpus}\n"),
            Some(Cpus::Masks(cpus)) if section == "Service" => format!("{MASK}{cpus}\n"),
            // systemd has no such key for these, so the line only records what we set ourselves.
            Some(Cpus::Masks(cpus)) => format!("# {MASK}{cpus}\n"),
        };
        format!("# From `neighbours` in numasteer's policy.\n[{section}]\n{weight}{cpus}")
    }
}

/// Returns whether anything changed.
pub fn install(state_dir: &Path, wanted: &BTreeMap<String, Limits>) -> Result<bool> {
    let texts = wanted.iter().filter(|(_, limits)| **limits != Limits::default());
    let texts: BTreeMap<String, String> =
        texts.map(|(unit, limits)| (unit.clone(), limits.text(unit))).collect();
    let path = state_dir.join(RECORD);
    let before: Record = durable::load(&path, VERSION)?.unwrap_or_default();
    let after = Record { units: texts.keys().cloned().collect() };
    let both = Record { units: &before.units | &after.units };
    if before == after && after.units.iter().all(|unit| read(unit).as_ref() == texts.get(unit)) {
        return Ok(false);
    }
    if both != before {
        durable::store(&path, VERSION, &both)?;
    }
    replace(&both.units, &texts)?;
    if after.units.is_empty() {
        durable::remove(&path)?;
    } else if after != both {
        // If this fails, the record only lists more than is ours.
        let _ = durable::store(&path, VERSION, &after);
    }
    Ok(true)
}

/// Removes every drop-in of this state directory's daemon.
pub fn release(state_dir: &Path, cause: Cause) -> Result<()> {
    let path = state_dir.join(RECORD);
    let Some(Record { units }) = durable::load(&path, VERSION)? else { return Ok(()) };
    replace(&units, &BTreeMap::new())?;
    if cause.keeps_records() { Ok(()) } else { Ok(durable::remove(&path)?) }
}

/// A unit without a text loses its drop-in.
fn replace(units: &BTreeSet<String>, texts: &BTreeMap<String, String>) -> Result<()> {
    widen(units.iter().filter(|unit| !texts.get(*unit).is_some_and(|it| it.contains(CPUSET))))?;
    let ending = |unit: &String| {
        let mask = mask_in(&read(unit)?)?;
        (texts.get(unit).and_then(|it| mask_in(it)).as_ref() != Some(&mask)).then_some(mask)
    };
    let ending: Vec<_> = units.iter().filter_map(|unit| Some((unit, ending(unit)?))).collect();
    let free_masks = || -> Result<()> {
        for (unit, mask) in &ending {
            units::cgroups_of(unit)?.iter().for_each(|cgroup| cgroup_masks::free(cgroup, mask));
        }
        Ok(())
    };
    // First while the drop-in still records the mask, and again for a unit that started meanwhile.
    free_masks()?;
    for unit in units {
        let file = path(unit);
        let dir = file.parent().unwrap_or(&file);
        if let Some(text) = texts.get(unit) {
            fs::create_dir_all(dir).at(dir)?;
            durable::write(&file, text.as_bytes())?;
        } else {
            durable::remove(&file)?;
            let _kept_unless_empty = fs::remove_dir(dir);
        }
    }
    units::reload(units.iter())?;
    free_masks()
}

/// The kernel refuses to empty the cpuset of a cgroup with members, so one that systemd is merely
/// told to forget would stay as it is.
fn widen<'a>(units: impl Iterator<Item = &'a String>) -> Result<()> {
    let narrowed = units.filter_map(|it| Some((it, read(it)?.split_once(CPUSET)?.0.to_owned())));
    let narrowed: Vec<_> = narrowed.collect();
    if narrowed.is_empty() {
        return Ok(());
    }
    let all = load::possible_cpus()?;
    for (unit, start) in &narrowed {
        durable::write(&path(unit), format!("{start}{CPUSET}{all}\n").as_bytes())?;
    }
    units::reload(narrowed.iter().map(|(unit, _)| *unit))
}

fn mask_in(text: &str) -> Option<CpuSet> {
    text.split_once(MASK)?.1.trim().parse().ok()
}

fn read(unit: &str) -> Option<String> {
    fs::read_to_string(path(unit)).ok()
}

fn path(unit: &str) -> PathBuf {
    Path::new(UNITS).join(format!("{unit}.d")).join(NAME)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drop_in_records_its_mask_also_where_systemd_has_no_key_for_it() {
        let cpus: CpuSet = "0-3,8".parse().unwrap();
        let limits = Limits { weight: Some(Weight(10)), cpus: Some(Cpus::Masks(cpus.clone())) };
        let [service, slice] = ["a.service", "a.slice"].map(|unit| limits.text(unit));
        assert!(service.ends_with("[Service]\nCPUWeight=10\nCPUAffinity=0-3,8\n"));
        assert!(slice.ends_with("[Slice]\nCPUWeight=10\n# CPUAffinity=0-3,8\n"));
        assert_eq!(mask_in(&slice), Some(cpus));
    }
}
