# Where the program has stopped, go up to the user's own code: out of the sanitizer, memcpy or an intrinsic's header.
python
import os, re

frame = gdb.newest_frame() if gdb.selected_thread() else None
while frame:
    source = frame.find_sal().symtab
    if source and os.path.isfile(source.fullname()) and not re.match("/usr/.*include/", source.fullname()):
        frame.select()
        gdb.execute("frame")
        break
    frame = frame.older()
end
