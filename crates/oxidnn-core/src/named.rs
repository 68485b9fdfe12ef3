//! Enums whose variants have names, for command lines and serialised settings.

/// Declares an enum with `ALL`, `NAMES`, `name`, `Display`, serde's traits, and a `FromStr` whose error lists the choices.
#[macro_export]
macro_rules! named_enum {
    (
        $(#[$meta:meta])*
        $visibility:vis enum $type:ident as $what:literal {
            $($(#[$variant_meta:meta])* $variant:ident = $name:literal,)+
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        $visibility enum $type {
            $($(#[$variant_meta])* $variant,)+
        }

        impl $type {
            #[doc(hidden)]
            pub const ALL: &'static [Self] = &[$(Self::$variant),+];

            #[doc(hidden)]
            pub const NAMES: &'static [&'static str] = &[$($name),+];

            #[doc(hidden)]
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }

        impl std::str::FromStr for $type {
            type Err = $crate::Error;

            fn from_str(text: &str) -> $crate::Result<Self> {
                let known = Self::ALL.iter().copied().find(|choice| choice.name().eq_ignore_ascii_case(text));
                known.ok_or_else(|| $crate::invalid($what, format!("one of {}", Self::NAMES.join(", ")), text))
            }
        }

        #[doc(hidden)]
        impl $crate::serde::Serialize for $type {
            fn serialize<S: $crate::serde::Serializer>(&self, serializer: S) -> $crate::Result<S::Ok, S::Error> {
                serializer.serialize_str(self.name())
            }
        }

        #[doc(hidden)]
        impl<'de> $crate::serde::Deserialize<'de> for $type {
            fn deserialize<D: $crate::serde::Deserializer<'de>>(deserializer: D) -> $crate::Result<Self, D::Error> {
                let name: String = $crate::serde::Deserialize::deserialize(deserializer)?;
                name.parse().map_err($crate::serde::de::Error::custom)
            }
        }
    };
}
