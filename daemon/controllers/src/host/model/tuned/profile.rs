//! TuneD's profile files, and how one is laid over those that it includes.

/// A profile's sections, in order.
#[derive(Clone, Debug, Default)]
pub struct Profile {
    pub(super) sections: Vec<Section>,
}

#[derive(Clone, Debug)]
pub(super) struct Section {
    pub name: String,
    pub options: Vec<(String, String)>,
}

impl Profile {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut profile = Self::default();
        let mut current = None;
        for (index, raw) in text.trim_start_matches('\u{feff}').lines().enumerate() {
            let line =
                raw.split(" #").next().unwrap_or(raw).split("\t#").next().unwrap_or(raw).trim();
            if line.is_empty() || line.starts_with(['#', ';']) {
                continue;
            }
            if let Some(name) = line.strip_prefix('[').and_then(|line| line.strip_suffix(']')) {
                current = Some(profile.position(name.trim()));
                continue;
            }
            let section = current.map(|at| &mut profile.sections[at]);
            match (section, line.split_once('=')) {
                (Some(section), Some((key, value))) => {
                    section.set(key.trim(), value.trim().trim_matches(['"', '\'']));
                }
                (Some(Section { options, .. }), None)
                    if raw.starts_with([' ', '\t']) && !options.is_empty() =>
                {
                    options
                        .last_mut()
                        .into_iter()
                        .for_each(|(_, value)| *value += &format!(" {line}"));
                }
                _ => {
                    return Err(format!(
                        "line {} is neither a [section] nor an option in one",
                        index + 1
                    ));
                }
            }
        }
        Ok(profile)
    }

    /// The names of the profiles that it builds on; one that starts with `-` may be missing.
    pub fn includes(&self) -> Vec<String> {
        let listed = self.section("main").and_then(|main| main.get("include")).unwrap_or_default();
        let names = listed.split([',', ';']).map(str::trim).filter(|name| !name.is_empty());
        names.map(|name| self.expand(name)).collect()
    }

    /// Lays `later` over this profile.
    pub fn merge(&mut self, later: Self) {
        for section in later.sections {
            let at = self.position(&section.name);
            let ours = &mut self.sections[at];
            if section.get("replace").is_some_and(is_true) {
                ours.options.clear();
            }
            for dropped in section.get("drop").unwrap_or_default().split([',', ';']) {
                ours.options.retain(|(key, _)| key != dropped.trim());
            }
            section.options.iter().for_each(|(key, value)| ours.set(key, value));
        }
    }

    /// Fills in `${name}` from `[variables]`. Functions and unknown names stay as they are.
    pub(super) fn expand(&self, text: &str) -> String {
        const LONGEST: usize = 4096;
        let variables = self.section("variables").map_or(&[][..], |section| &section.options);
        // A variable may use those before it.
        variables.iter().rev().fold(text.into(), |text: String, (name, value)| {
            if text.len() > LONGEST || value.len() > LONGEST {
                return text;
            }
            text.replace(&format!("${{{name}}}"), value)
        })
    }

    fn section(&self, name: &str) -> Option<&Section> {
        self.sections.iter().find(|section| section.name == name)
    }

    fn position(&mut self, name: &str) -> usize {
        self.sections.iter().position(|section| section.name == name).unwrap_or_else(|| {
            self.sections.push(Section { name: name.into(), options: Vec::new() });
            self.sections.len() - 1
        })
    }
}

impl Section {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.options.iter().find(|(name, _)| name == key).map(|(_, value)| value.as_str())
    }

    fn set(&mut self, key: &str, value: &str) {
        match self.options.iter_mut().find(|(name, _)| name == key) {
            Some((_, old)) => *old = value.into(),
            None => self.options.push((key.into(), value.into())),
        }
    }
}

pub(super) fn is_true(value: &str) -> bool {
    matches!(value.to_ascii_lowercase().as_str(), "1" | "true" | "t" | "y" | "yes")
}
