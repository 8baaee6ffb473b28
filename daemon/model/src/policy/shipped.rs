//! The policies that are built into the programs.

macro_rules! shipped {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../../../policies/", $name, ".yaml")))),*]
    };
}

const POLICIES: [(&str, &str); 7] = shipped![
    "postgres-oltp",
    "postgres-analytics",
    "postgres-multi-tenant",
    "postgres-single-socket",
    "postgres-mixed-load",
    "observe-only",
    "demo"
];

pub fn names() -> impl Iterator<Item = &'static str> {
    POLICIES.iter().map(|(name, _)| *name)
}

pub fn text(name: &str) -> Option<&'static str> {
    POLICIES.iter().find(|(shipped, _)| shipped.eq_ignore_ascii_case(name)).map(|(_, text)| *text)
}
