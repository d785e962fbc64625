// The programs of the `tc` mode.
#include "mute.h"

enum { IS_BESIDE_XDP = 0 };
#include "copy.h"
