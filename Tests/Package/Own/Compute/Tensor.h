#pragma once

#error "Keel included a header of the application's, which has the name of one of its own"
