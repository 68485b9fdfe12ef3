//! Declaring functions, enums and parameter types once, for both the library and its header.

/// Exports functions that return a status. Each parameter's type is a [`Param`](super::Param), and the body gets its
/// checked value. `= "0"` after a type is the default that C++ callers get.
macro_rules! exported {
    ($(
        $(#[doc = $doc:literal])+
        fn $name:ident($($param:ident: $type:ty $(= $default:literal)?),* $(,)?) $body:block
    )+) => {
        $(
            $(#[doc = $doc])+
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($param: <$type as $crate::abi::Param>::Raw),*) -> $crate::enums::Status {
                $crate::failure::guard(stringify!($name), || {
                    $(
                        // SAFETY: this is that C call.
                        let $param = unsafe { <$type as $crate::abi::Param>::from_c($param, stringify!($param)) }?;
                        // Some arguments are only checked.
                        let _ = &$param;
                    )*
                    $body
                })
            }
        )+

        #[cfg(test)]
        pub fn declarations() -> Vec<$crate::abi::Declaration> {
            vec![$($crate::abi::Declaration {
                doc: &[$($doc),+],
                name: stringify!($name),
                params: vec![$((<$type as $crate::abi::Param>::c_type(), stringify!($param), concat!($($default)?))),*],
            }),+]
        }
    };
}

/// Implements [`Param`](super::Param) by a conversion that reads no memory.
macro_rules! param {
    ($type:ty, $c_type:expr, $raw:ty => $value:ty, |$argument:ident, $name:ident| $convert:expr) => {
        impl $crate::abi::Param for $type {
            type Raw = $raw;
            type Value = $value;

            #[cfg(test)]
            fn c_type() -> String {
                $c_type.into()
            }

            unsafe fn from_c($argument: $raw, $name: &'static str) -> $crate::failure::Result<$value> {
                $convert
            }
        }
    };
}

/// Parameters of which every value is valid.
macro_rules! plain_params {
    ($($type:ty: $c_type:literal),+) => {
        $(param!($type, $c_type, $type => $type, |raw, _name| Ok(raw));)+
    };
}

/// Makes each type an [`Object`](super::Object) with the given struct tag.
macro_rules! objects {
    ($($type:ty: $tag:literal),+) => {
        $(impl $crate::abi::Object for $type {
            const TAG: &'static str = $tag;
        })+
    };
}

/// Declares enums. In C, `Name` is `miopenName_t`, and each value has the prefix before its name.
macro_rules! c_enums {
    ($($name:ident $prefix:literal { $($variant:ident = $value:literal),+ $(,)? })+) => {
        $(
            #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
            #[repr(u32)]
            pub enum $name {
                $($variant = $value),+
            }

            impl TryFrom<u32> for $name {
                type Error = u32;

                fn try_from(raw: u32) -> Result<Self, u32> {
                    match raw {
                        $($value => Ok(Self::$variant),)+
                        _ => Err(raw),
                    }
                }
            }

            impl $name {
                const C_TYPE: &str = concat!("miopen", stringify!($name), "_t");

                /// The value's name in C.
                #[allow(dead_code, reason = "few enums are printed")]
                pub fn c_name(self) -> &'static std::ffi::CStr {
                    let name = match self {
                        $(Self::$variant => concat!($prefix, stringify!($variant), "\0")),+
                    };
                    std::ffi::CStr::from_bytes_with_nul(name.as_bytes()).unwrap_or_default()
                }
            }

            param!($name, $name::C_TYPE, u32 => $name, |raw, name| {
                let unknown = |raw| $crate::failure::bad(name, format_args!("a {}", $name::C_TYPE), raw as i32);
                raw.try_into().map_err(unknown)
            });

            impl serde::Serialize for $name {
                fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                    serializer.serialize_u32(*self as u32)
                }
            }

            impl<'de> serde::Deserialize<'de> for $name {
                fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                    let unknown = |raw| serde::de::Error::custom(format_args!("{raw} is no {}", Self::C_TYPE));
                    u32::deserialize(deserializer)?.try_into().map_err(unknown)
                }
            }
        )+

        /// Each enum's name in C, and its values.
        #[cfg(test)]
        pub const ALL: &[(&str, &[(&str, u32)])] =
            &[$(($name::C_TYPE, &[$((concat!($prefix, stringify!($variant)), $value)),+])),+];
    };
}
