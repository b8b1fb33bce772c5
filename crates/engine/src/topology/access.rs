//! Who may connect to a socket, and where one can be.

use std::path::Path;

use rustix::process::Gid;
use serde_json::Value as Json;

use super::spec::Folder;
use super::value::{Value, parsed, text};
use super::{Problem, schema};
use control_api::text::quoted;

/// The length of `sockaddr_un::sun_path`, less the terminator.
const MAX_SOCKET_PATH_BYTES: usize = 107;

/// Checks that `path` fits a socket's address.
pub fn check_socket_length(path: &Path) -> Result<(), Problem> {
    let length = path.as_os_str().len();
    if length <= MAX_SOCKET_PATH_BYTES {
        return Ok(());
    }
    Err(Problem::new(
        format_args!("the socket path {path:?} is too long, at {length} bytes"),
        format_args!("use a shorter one: Linux allows {MAX_SOCKET_PATH_BYTES}"),
    ))
}

/// A socket file's group and permission bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Access {
    /// The group, if it is not to be the daemon's.
    pub group: Option<Gid>,
    /// The permission bits.
    pub mode: u32,
}

impl Access {
    /// Owner only, unless a group is named: that can only be meant to let the group in.
    pub fn new(group: Option<&Group>, mode: Option<Mode>) -> Result<Self, Problem> {
        let default = if group.is_some() { 0o660 } else { 0o600 };
        let group = group.map(Group::resolve).transpose()?;
        Ok(Self { group, mode: mode.map_or(default, |mode| mode.0) })
    }
}

/// A group's name or number. It is looked up when used, as groups come and go.
#[derive(Clone, Debug, PartialEq)]
pub struct Group(String);

impl Group {
    /// Looks the group up.
    pub fn resolve(&self) -> Result<Gid, Problem> {
        let by_name = uzers::get_group_by_name(&self.0).map(|group| group.gid());
        // To chown, the largest number means "leave the group as it is".
        let by_number = || self.0.parse().ok();
        by_name.or_else(by_number).filter(|&gid| gid != u32::MAX).map(Gid::from_raw).ok_or_else(
            || {
                let cause = format!("there is no group {}", quoted(&self.0));
                Problem::new(cause, "give one that `getent group` lists, or a number").passing()
            },
        )
    }
}

impl Value for Group {
    const PLACEHOLDER: &'static str = "GROUP";
    const EXPECTED: &'static str = "a group's name or number";

    fn read(json: &Json, _: Folder) -> Result<Self, Problem> {
        parsed(json, |text| (1..=256).contains(&text.len()).then(|| Self(text.to_owned())))
    }

    fn write(&self) -> Json {
        self.0.as_str().into()
    }

    fn schema() -> Json {
        schema::either([schema::text(r"\S"), schema::whole(0, u32::MAX.into())])
    }
}

/// Permission bits. Digits are octal with or without quotes, as they are to chmod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mode(u32);

impl Value for Mode {
    const PLACEHOLDER: &'static str = "MODE";
    const EXPECTED: &'static str = "an octal mode such as \"0660\"";

    fn read(json: &Json, _: Folder) -> Result<Self, Problem> {
        let mode = parsed(json, |text| {
            let bits = u32::from_str_radix(text.strip_prefix("0o").unwrap_or(text), 8).ok()?;
            (bits <= 0o777).then_some(Self(bits))
        })?;
        // This also catches modes turned into decimal: 432 for 0660 would let everyone write.
        if mode.0 & 0o600 != 0o600 {
            let cause = format!("the mode {} shuts out the socket's owner", text::<Self>(json)?);
            return Err(Problem::new(cause, format_args!("give {}", Self::EXPECTED)));
        }
        Ok(mode)
    }

    fn write(&self) -> Json {
        format!("{:04o}", self.0).into()
    }

    fn schema() -> Json {
        schema::either([schema::text(r"^\s*(0o)?0*[67][0-7]{2}\s*$"), schema::whole(600, 777)])
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn modes_are_octal_however_they_are_written() {
        for mode in [json!("0660"), json!("660"), json!("0o660"), json!(660)] {
            assert_eq!(Mode::read(&mode, None), Ok(Mode(0o660)));
        }
        for bad in [json!(432), json!("0680"), json!("4660"), json!("rw")] {
            assert!(Mode::read(&bad, None).is_err(), "{bad}");
        }
    }

    #[test]
    fn only_the_owner_has_access_until_a_group_is_named() {
        let mode = |group: Option<&Group>, mode| Access::new(group, mode).unwrap().mode;
        let group = Group("12345".into());
        assert_eq!(mode(None, None), 0o600);
        assert_eq!(mode(Some(&group), None), 0o660);
        assert_eq!(mode(Some(&group), Some(Mode(0o600))), 0o600);
    }
}
