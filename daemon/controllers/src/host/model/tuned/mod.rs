//! Turns a TuneD profile into a policy.

mod options;
mod profile;

use std::collections::BTreeMap;

pub use profile::Profile;
use profile::{Section, is_true};
use serde::Serialize;
use serde_yaml::{Mapping, Value};

use super::Target;
use crate::policy::{ClusterPolicy, Document, Draft, Facts, PolicyError};
use crate::text::printable;

/// Options that steer a section rather than set something.
const STEERING: [&str; 8] =
    ["type", "enabled", "replace", "drop", "priority", "devices", "uname_regex", "dynamic"];
const ARCHITECTURES: [&str; 4] = ["x86_64", "aarch64", "ppc64le", "s390x"];

#[derive(Clone, Debug, Serialize)]
pub struct Import {
    /// YAML, with `left_out` as comments.
    pub policy: String,
    pub left_out: Vec<LeftOut>,
    /// What the profile sets on every architecture, and to what.
    #[serde(skip)]
    pub settings: BTreeMap<Target, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct LeftOut {
    pub section: String,
    pub option: String,
    pub value: String,
    pub reason: String,
}

/// One `host` section in the making.
#[derive(Default)]
struct Settings {
    values: Vec<(Target, Value)>,
    disks: Option<Value>,
}

struct Importer<'a> {
    profile: &'a Profile,
    check: &'a dyn Fn(&ClusterPolicy) -> Result<(), PolicyError>,
    /// `None` is for every host.
    by_arch: BTreeMap<Option<&'static str>, Settings>,
    import: Import,
}

/// `check` refuses settings that the host does not know, which TuneD would pass in silence.
pub fn import(
    name: &str,
    profile: &Profile,
    check: &dyn Fn(&ClusterPolicy) -> Result<(), PolicyError>,
) -> Import {
    let import = Import { policy: String::new(), left_out: Vec::new(), settings: BTreeMap::new() };
    let mut importer = Importer { profile, check, by_arch: BTreeMap::new(), import };
    profile.sections.iter().for_each(|section| importer.section(section));
    let Importer { by_arch, mut import, .. } = importer;
    import.policy = comment(&format!("Imported from the TuneD profile {name}."));
    for left_out in &import.left_out {
        import.policy += &comment(&format!("Left out: {left_out}"));
    }
    import.policy += &document(&by_arch);
    import
}

impl Importer<'_> {
    fn section(&mut self, section: &Section) {
        if section.get("enabled").is_some_and(|enabled| !is_true(enabled)) {
            return;
        }
        let plugin = section.get("type").unwrap_or(&section.name);
        let scope = self.scope(plugin, section);
        for (key, value) in &section.options {
            let value = self.profile.expand(value);
            let outcome = match (plugin, key.as_str()) {
                ("main", "include") if value.contains("${") => {
                    Err("a TuneD function chooses one of the includes".into())
                }
                ("variables", "include") => Err("variables from another file are not read".into()),
                ("main" | "variables", _) => continue,
                (_, key) if STEERING.contains(&key) || key.ends_with("_regex") => continue,
                _ => scope.clone().and_then(|scope| self.option(plugin, scope, key, &value)),
            };
            if let Err(reason) = outcome {
                let (section, option) = (section.name.clone(), key.clone());
                self.import.left_out.push(LeftOut { section, option, value, reason });
            }
        }
    }

    /// The architecture that a section is for, and the disks that it names.
    fn scope(
        &self,
        plugin: &str,
        section: &Section,
    ) -> Result<(Option<&'static str>, Value), String> {
        if let Some(test) =
            ["cpuinfo_regex", "devices_udev_regex"].iter().find(|t| section.get(t).is_some())
        {
            return Err(format!("its section depends on {test}, which a policy cannot test"));
        }
        let arch = section.get("uname_regex").map(|pattern| {
            let found =
                ARCHITECTURES.into_iter().find(|arch| *arch == self.profile.expand(pattern));
            found.ok_or("its section depends on a uname_regex that is more than an architecture")
        });
        let devices = self.profile.expand(section.get("devices").unwrap_or("*"));
        let disks = match devices.trim() {
            "*" => "all".into(),
            names if plugin == "disk" && !names.contains(['*', '?', '!', '[', '$']) => {
                names.split([',', ';']).map(str::trim).collect()
            }
            _ => return Err(format!("its section is only for the devices `{devices}`")),
        };
        Ok((arch.transpose()?, disks))
    }

    fn option(
        &mut self,
        plugin: &str,
        (arch, disks): (Option<&'static str>, Value),
        key: &str,
        value: &str,
    ) -> Result<(), String> {
        let (target, value) = options::translate(plugin, key, value)?;
        let settings = self.by_arch.entry(arch).or_default();
        let twin = target.twin();
        // Profiles zero a ratio to make way for a size, which the kernel does by itself.
        let twin_is_set = settings.values.iter().any(|(other, _)| Some(other) == twin.as_ref());
        if value == "0" && twin_is_set {
            return Ok(());
        }
        let yaml = options::to_yaml(&target, &value)?;
        let alone = Settings { values: vec![(target.clone(), yaml.clone())], disks: None };
        parse(&document(&BTreeMap::from([(None, alone)])))
            .and_then(|policy| if arch.is_none() { (self.check)(&policy) } else { Ok(()) })
            .map_err(|error| error.message)?;
        if matches!(target, Target::Disk(_))
            && *settings.disks.get_or_insert(disks.clone()) != disks
        {
            return Err("a policy has one set of disks, and another section names others".into());
        }
        let is_replaced = |other: &Target| *other == target || Some(other) == twin.as_ref();
        settings.values.retain(|(other, _)| !is_replaced(other));
        if arch.is_none() {
            self.import.settings.retain(|other, _| !is_replaced(other));
            self.import.settings.insert(target.clone(), value);
        }
        settings.values.push((target, yaml));
        Ok(())
    }
}

impl Settings {
    fn to_yaml(&self) -> Value {
        let mut host = Value::from(Mapping::new());
        for (target, value) in &self.values {
            let place = match (target.setting(), target) {
                (Some(setting), _) => &mut host[setting.key],
                (None, Target::Sysctl(_)) => &mut host["sysctl"][target.to_string()],
                (None, _) => &mut host["sysfs"][target.to_string()],
            };
            *place = value.clone();
        }
        if let Some(disks) = &self.disks {
            host["disks"] = disks.clone();
        }
        host
    }
}

fn document(by_arch: &BTreeMap<Option<&str>, Settings>) -> String {
    let mut policy = Value::from(Mapping::from_iter([("version".into(), 1.into())]));
    let mut when = Vec::new();
    for (arch, settings) in by_arch.iter().filter(|(_, settings)| !settings.values.is_empty()) {
        let Some(arch) = arch else {
            policy["host"] = settings.to_yaml();
            continue;
        };
        let mut section = Value::Null;
        section["if"]["arch"] = (*arch).into();
        section["host"] = settings.to_yaml();
        when.push(section);
    }
    if !when.is_empty() {
        policy["when"] = when.into();
    }
    serde_yaml::to_string(&policy).expect("maps with text keys always serialise")
}

/// YAML allows no control character in a comment, and no byte order mark.
fn comment(text: &str) -> String {
    format!("# {}\n", printable(text).replace(['\u{feff}', '\u{fffe}', '\u{ffff}'], "?"))
}

fn parse(text: &str) -> Result<ClusterPolicy, PolicyError> {
    let facts = Facts::default();
    let mut draft = Draft::new(&facts);
    draft.merge(&Document::parse("import", text)?)?;
    draft.finish().map(|policy| policy.defaults)
}

impl std::fmt::Display for LeftOut {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "[{}] {}={}: {}", self.section, self.option, self.value, self.reason)
    }
}
